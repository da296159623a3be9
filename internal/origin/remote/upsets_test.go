package remote

import (
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/tierstore/tierstore/internal/origin"
	"github.com/tierstore/tierstore/internal/origin/origintest"
	"github.com/tierstore/tierstore/nvme"
)

func TestRejectedTokenIsReadAgain(t *testing.T) {
	r := newRig(t, 2, mib)
	r.Token = "s3cret-new"
	tokenFile := filepath.Join(os.Getenv("HF_HOME"), "token")
	must(t, os.WriteFile(tokenFile, []byte("s3cret-old"), 0o600))
	o, err := origin.Open(t.Context(), origintest.Model)
	must(t, err)
	_, _, err = o.List(t.Context())
	wantError(t, err, origin.ErrDenied, "rejects the token")

	must(t, os.WriteFile(tokenFile, []byte(r.Token), 0o600))
	objects, _, err := o.List(t.Context())
	if must(t, err); len(objects) != 3 {
		t.Errorf("listed %v", objects)
	}
}

func TestPaymentRequiredIsNamed(t *testing.T) {
	r := newRig(t, 1, 10)
	unpaid := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusPaymentRequired) }))
	defer unpaid.Close()
	r.FilesURL = unpaid.URL
	for _, endpoint := range []string{r.URL, unpaid.URL} {
		t.Setenv("HF_ENDPOINT", endpoint)
		_, err := r.tryOpen(origintest.Model)
		wantError(t, err, origin.ErrDenied, "402 Payment Required: a quota")
	}
}

func TestMirrorThatServesFilesItself(t *testing.T) {
	r := newRig(t, 3, mib)
	r.Direct = true
	must(t, r.read())
}

func TestURLWithTheRepositoryTypeIsTheSameModel(t *testing.T) {
	r := newRig(t, 1, mib)
	must(t, r.pull())
	t.Setenv("HF_HUB_OFFLINE", "1")
	m, err := r.tryOpen("hf://models/org/model")
	must(t, err)
	if must(t, readAll(t, m.Files[0], r.data)); m.Name != "org/model" {
		t.Errorf("it is named %s", m.Name)
	}
}

func TestOfflineTakesTheLatestWholeModel(t *testing.T) {
	const shard = "model-00001-of-00002.safetensors"
	for title, c := range map[string]struct {
		pulled   bool
		file     string
		age      time.Duration // of the hub client's download
		wantKept bool
	}{
		"only listed":          {false, weights, time.Hour, true},
		"pulled before":        {true, weights, -time.Hour, true},
		"pulled since":         {true, weights, time.Hour, false},
		"download is not done": {true, shard, -time.Hour, false},
	} {
		t.Run(title, func(t *testing.T) {
			r := newRig(t, 2, mib)
			if r.open(); c.pulled {
				must(t, r.pull())
			}
			repo, commit := filepath.Join(os.Getenv("HF_HOME"), "hub", "models--org--model"), strings.Repeat("c", 40)
			ref, snapshot, kept := filepath.Join(repo, "refs", "main"), filepath.Join(repo, "snapshots", commit), safetensors(t, 7, 2, mib)
			must(t, os.MkdirAll(snapshot, 0o755))
			must(t, os.MkdirAll(filepath.Dir(ref), 0o755))
			must(t, os.WriteFile(filepath.Join(snapshot, c.file), kept, 0o644))
			must(t, os.WriteFile(ref, []byte(commit), 0o644))
			must(t, os.Chtimes(ref, time.Time{}, time.Now().Add(-c.age)))
			t.Setenv("HF_HUB_OFFLINE", "1")
			if c.wantKept {
				r.data = kept
			}
			must(t, r.read())
		})
	}
}

func TestPullOutlivesTheCacheFolder(t *testing.T) {
	r := newRig(t, 4, mib)
	var once sync.Once
	must(t, r.open().Pull(t.Context(), func(int64) {
		once.Do(func() { must(t, os.Rename(r.opts.Cache.Dir, filepath.Join(t.TempDir(), "gone"))) }) // at one stroke
	}))
	t.Setenv("HF_HUB_OFFLINE", "1")
	must(t, r.read())
}

func TestStoppedPullerDoesNotBlockAReader(t *testing.T) {
	r := newRig(t, 2, mib)
	f, puller := r.open().Files[0], nvme.NewCache(r.opts.Cache, r.opts.Counters)
	for piece := 1; piece < f.pieces; piece++ {
		unlock, err := puller.Lock(t.Context(), pieceKind, f.pieceKey(piece))
		must(t, err)
		defer unlock()
		draft, err := puller.Create(t.Context(), pieceKind, f.pieceKey(piece), f.pieceLen(piece))
		must(t, err)
		defer draft.Close()
	}
	drafts, _ := filepath.Glob(filepath.Join(r.opts.Cache.Dir, "*", "*.draft"))
	for _, draft := range drafts {
		_ = os.Chtimes(draft, time.Time{}, time.Now().Add(-time.Hour)) // the header's may have been committed since
	}
	defer time.AfterFunc(time.Minute, func() { f.model.Cancel(os.ErrDeadlineExceeded) }).Stop()
	must(t, readAll(t, f, r.data))
}
