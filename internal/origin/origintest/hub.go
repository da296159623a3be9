package origintest

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

const (
	// Model is the URL of the one model that a [Hub] has.
	Model = "hf://" + repo

	repo     = "org/model"
	pageSize = 2                  // so that listings are paged
	secret   = "s3cret-signature" // in every signed address, for tests to look for in errors
)

// Hub stands in for the Hugging Face hub. As the real one does, it sends
// requests for weights on to signed addresses at a second server.
type Hub struct {
	// URL is the endpoint. FilesURL is where it redirects to: to put a [Proxy] there, change it before any request.
	URL, FilesURL string
	// Token, if set before any request, makes the model gated.
	Token string
	// Direct, if set before any request, has the hub serve weights itself, as a mirror may.
	Direct bool
	// Served counts the bytes of files that were asked for, and Resolves the requests to the hub for one.
	Served, Resolves atomic.Int64

	t       testing.TB
	servers []*httptest.Server
	epoch   atomic.Int64 // of the signatures that are valid

	mu     sync.Mutex
	head   string
	files  map[string][]byte // of that commit, the only one kept
	hashes map[string]string
}

// NewHub starts a hub with these files, and sets the environment to use it and nothing of the user's.
func NewHub(t testing.TB, files map[string][]byte) *Hub {
	h := &Hub{t: t}
	h.Commit(files)
	api := http.NewServeMux()
	api.HandleFunc("/api/models/"+repo+"/revision/{revision}", h.revision)
	api.HandleFunc("/api/models/"+repo+"/tree/{commit}", h.tree)
	api.HandleFunc("/"+repo+"/resolve/{commit}/{name...}", h.resolve)
	api.HandleFunc("/", func(w http.ResponseWriter, _ *http.Request) { refuse(w, http.StatusUnauthorized, "RepoNotFound") })
	h.servers = []*httptest.Server{httptest.NewServer(api), httptest.NewServer(http.HandlerFunc(h.signed))}
	h.URL, h.FilesURL = h.servers[0].URL, h.servers[1].URL
	t.Cleanup(h.Close)
	Isolate(t)
	t.Setenv("HF_ENDPOINT", h.URL)
	return h
}

// Isolate hides the user's token, the hub's own cache and the offline switch from a test.
func Isolate(t testing.TB) {
	for _, name := range []string{
		"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "HF_HUB_DISABLE_IMPLICIT_TOKEN",
		"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE",
	} {
		t.Setenv(name, "")
	}
	t.Setenv("HF_HOME", t.TempDir())
}

// Close takes the hub down.
func (h *Hub) Close() {
	for _, s := range h.servers {
		s.Close()
	}
}

// Commit replaces the model and its history, and returns the new commit.
// The hashes are taken now, so changing a file's bytes afterwards makes it corrupt.
func (h *Hub) Commit(files map[string][]byte) string {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.files, h.hashes = files, map[string]string{}
	for name, data := range files {
		h.hashes[name] = fmt.Sprintf("%x", sha256.Sum256(data))
	}
	h.head = fmt.Sprintf("%.20x", sha256.Sum256(fmt.Append(nil, h.hashes)))
	return h.head
}

// Expire ends the validity of all signed addresses so far.
func (h *Hub) Expire() { h.epoch.Add(1) }

func refuse(w http.ResponseWriter, status int, code string) {
	w.Header().Set("X-Error-Code", code)
	w.WriteHeader(status)
}

func isLarge(name string) bool { return !strings.HasSuffix(name, ".json") }

func (h *Hub) revision(w http.ResponseWriter, r *http.Request) {
	h.mu.Lock()
	defer h.mu.Unlock()
	switch auth := r.Header.Get("Authorization"); {
	case auth != "" && auth != "Bearer "+h.Token:
		w.Header().Set("X-Error-Message", "Invalid credentials in Authorization header")
		w.WriteHeader(http.StatusUnauthorized)
	case !slices.Contains([]string{"main", "refs/pr/1"}, r.PathValue("revision")):
		refuse(w, http.StatusNotFound, "RevisionNotFound")
	default:
		fmt.Fprintf(w, `{"sha": %q}`, h.head)
	}
}

func (h *Hub) tree(w http.ResponseWriter, r *http.Request) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if r.PathValue("commit") != h.head {
		refuse(w, http.StatusNotFound, "RevisionNotFound")
		return
	}
	first, _ := strconv.Atoi(r.FormValue("cursor"))
	names := slices.Sorted(maps.Keys(h.files))[first:]
	if len(names) > pageSize {
		names = names[:pageSize]
		w.Header().Set("Link", fmt.Sprintf(`<%s%s?cursor=%d>; rel="next"`, h.URL, r.URL.Path, first+pageSize))
	}
	entries := make([]map[string]any, len(names))
	for i, name := range names {
		entries[i] = map[string]any{"type": "file", "path": name, "size": len(h.files[name])}
		if isLarge(name) {
			entries[i]["lfs"] = map[string]any{"oid": h.hashes[name]}
		}
	}
	_ = json.NewEncoder(w).Encode(entries) // the client may have left
}

func (h *Hub) resolve(w http.ResponseWriter, r *http.Request) {
	h.Resolves.Add(1)
	commit, name := r.PathValue("commit"), r.PathValue("name")
	switch _, found := h.file(commit, name); {
	case h.Token != "" && r.Header.Get("Authorization") != "Bearer "+h.Token:
		refuse(w, http.StatusUnauthorized, "GatedRepo")
	case !found:
		refuse(w, http.StatusNotFound, "EntryNotFound")
	case isLarge(name) && !h.Direct:
		if r.Header.Get("Range") != "" {
			h.t.Error("the hub was asked for a range, and may sign an address for that alone")
		}
		http.Redirect(w, r, fmt.Sprintf("%s/%s/%s?%s", h.FilesURL, commit, url.PathEscape(name), h.signature()), http.StatusFound)
	default:
		h.serve(w, r, commit, name)
	}
}

func (h *Hub) signature() string { return fmt.Sprintf("%s=%d", secret, h.epoch.Load()) }

func (h *Hub) signed(w http.ResponseWriter, r *http.Request) {
	if r.Header.Get("Authorization") != "" {
		h.t.Error("the token was passed to another server")
	}
	if r.URL.RawQuery != h.signature() {
		http.Error(w, "expired: "+r.URL.RawQuery, http.StatusForbidden)
		return
	}
	commit, name, _ := strings.Cut(r.URL.Path[1:], "/")
	h.serve(w, r, commit, name)
}

func (h *Hub) file(commit, name string) ([]byte, bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	data, found := h.files[name]
	return data, found && commit == h.head
}

func (h *Hub) serve(w http.ResponseWriter, r *http.Request, commit, name string) {
	data, found := h.file(commit, name)
	if !found {
		http.NotFound(w, r)
		return
	}
	first, last := 0, len(data)-1
	_, _ = fmt.Sscanf(r.Header.Get("Range"), "bytes=%d-%d", &first, &last) // without one, all of it
	h.Served.Add(int64(last - first + 1))
	w.Header().Set("Content-Type", "application/octet-stream")
	http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(data))
}
