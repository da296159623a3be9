package origin

import (
	"context"
	"fmt"
	"io"
	"strings"
	"sync"
	"time"
)

// Object is one version of one file of a model.
type Object struct {
	Name    string `json:"name"` // slash-separated, relative to the model's root
	Size    int64  `json:"size"`
	Version string `json:"version"`          // pins the bytes: a commit, a version id or an ETag
	SHA256  string `json:"sha256,omitempty"` // in hex, if the origin publishes it
}

// Origin is the place that one URL names. Its errors hold no secret and no
// signed address, and it is safe for concurrent use.
type Origin interface {
	// Identity names the place, endpoint included and no secret, for cache keys.
	// It needs no network.
	Identity() string
	// List pins the model and lists its files. file is the one that the URL
	// names, if it names one.
	List(ctx context.Context) (objects []Object, file string, err error)
	// Get starts one attempt at [off, off+n) of exactly that version. The caller
	// retries, watches for stalls and checks the length. Get may be called with
	// the objects of an earlier process's List.
	Get(ctx context.Context, o Object, off, n int64) (io.ReadCloser, error)
}

type opener = func(ctx context.Context, url string) (Origin, error)

var openers sync.Map // by scheme

// Register makes open the way to URLs that start with scheme://.
func Register(scheme string, open func(ctx context.Context, url string) (Origin, error)) {
	openers.Store(scheme, open)
}

// IsURL reports whether path starts with a scheme, and so names no local file.
func IsURL(path string) bool {
	scheme, _, ok := strings.Cut(path, "://")
	return ok && scheme != "" && strings.Trim(strings.ToLower(scheme), "abcdefghijklmnopqrstuvwxyz0123456789+") == ""
}

// Open returns the origin that url names, without using the network.
func Open(ctx context.Context, url string) (Origin, error) {
	// The rest of a URL of an unknown kind may be a signature, so errors leave it out.
	scheme, _, _ := strings.Cut(url, "://")
	if open, ok := openers.Load(scheme); ok {
		return open.(opener)(ctx, url)
	}
	if scheme == "s3" {
		return nil, fmt.Errorf(`%w: this program was built without S3; add import _ "github.com/tierstore/tierstore/s3"`, ErrURL)
	}
	return nil, fmt.Errorf("%w: %.20s:// is not supported; give a local path, hf://org/name[@revision][/file] or s3://bucket/prefix", ErrURL, scheme)
}

// Keeper is an Origin whose own client may have left files on this machine. They are only read.
type Keeper interface {
	// Kept returns the path at which that client would keep o.
	Kept(o Object) string
	// ListKept is List for what that client last downloaded, and needs no network.
	// seen is when the client learnt of that version.
	ListKept() (objects []Object, file string, seen time.Time)
}
