package hub

import (
	"context"
	"fmt"
	"io/fs"
	"net/url"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/tierstore/tierstore/internal/origin"
)

func init() { origin.Register("hf", open) }

// repo is a model repository at one revision.
type repo struct {
	settings
	id, revision, file string

	token  atomic.Pointer[string] // read again when the hub rejects it
	pages  sync.Map               // by address, the pages listed so far
	signed sync.Map               // by origin.Object, the *url.URL that last served it
}

var (
	// A revision holds no slash unless it is escaped, or is one of the hub's own refs.
	urlPattern    = regexp.MustCompile(`^hf://(\w[\w.-]{0,95}/\w[\w.-]{0,95})(?:@(refs/(?:pr|convert)/[\w.-]+|[^/?#]+))?(?:/([^?#]*))?$`)
	commitPattern = regexp.MustCompile(`^[0-9a-f]{40}$`)
	sha256Pattern = regexp.MustCompile(`^[0-9a-f]{64}$`)
)

// Canonical drops the repository's type from hf://models/org/name. It leaves other URLs as they are.
func Canonical(address string) string {
	if rest, typed := strings.CutPrefix(address, "hf://models/"); typed && urlPattern.MatchString("hf://"+rest) {
		return "hf://" + rest
	}
	return address
}

func open(_ context.Context, address string) (origin.Origin, error) {
	malformed := fmt.Errorf("%w: write it as hf://org/name[@revision][/file], such as hf://openai-community/gpt2", origin.ErrURL)
	parts := urlPattern.FindStringSubmatch(Canonical(address))
	if parts == nil {
		return nil, malformed
	}
	r := &repo{id: parts[1], revision: "main", file: strings.TrimSuffix(parts[3], "/")}
	var err error
	if parts[2] != "" {
		r.revision, err = url.PathUnescape(parts[2])
	}
	if err != nil || !isName(r.revision) || r.file != "" && !isName(r.file) {
		return nil, malformed
	}
	if r.settings, err = readSettings(); err != nil {
		return nil, err
	}
	token, err := r.readToken()
	r.token.Store(&token)
	return r, err
}

// isName reports whether name is a path that stays below where it starts.
func isName(name string) bool { return fs.ValidPath(name) && name != "." }

// Identity leaves out the revision, so that revisions share the files that they have in common.
func (r *repo) Identity() string { return r.address(r.id).String() }

// address returns the endpoint's URL for a path, which is escaped already.
func (r *repo) address(path string) *url.URL { return r.endpoint.JoinPath(path) }
