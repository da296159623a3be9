package hub

import (
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/tierstore/tierstore/internal/origin"
	"github.com/tierstore/tierstore/internal/text"
)

// folder is where the hub's own client keeps the repository.
func (r *repo) folder() string {
	return filepath.Join(r.cacheDir, "models--"+strings.ReplaceAll(r.id, "/", "--"))
}

// Kept prefers a blob, which is named by its hash and so serves every commit that has it.
func (r *repo) Kept(o origin.Object) string {
	if sha256Pattern.MatchString(o.SHA256) {
		blob := filepath.Join(r.folder(), "blobs", o.SHA256)
		if _, err := os.Stat(blob); err == nil {
			return blob
		}
	}
	return filepath.Join(r.folder(), "snapshots", o.Version, o.Name)
}

func (r *repo) ListKept() (objects []origin.Object, file string, seen time.Time) {
	commit, refPath := r.revision, filepath.Join(r.folder(), "refs", r.revision)
	if info, err := os.Stat(refPath); err == nil {
		seen = info.ModTime()
	}
	if ref, err := os.ReadFile(refPath); err == nil {
		commit = strings.TrimSpace(string(text.Decode(ref)))
	}
	if !commitPattern.MatchString(commit) {
		return nil, "", seen
	}
	snapshot := os.DirFS(filepath.Join(r.folder(), "snapshots", commit))
	_ = fs.WalkDir(snapshot, ".", func(name string, _ fs.DirEntry, _ error) error { // what cannot be read is not kept
		if info, err := fs.Stat(snapshot, name); err == nil && info.Mode().IsRegular() {
			blob, _ := fs.ReadLink(snapshot, name)
			objects = append(objects, origin.Object{Name: name, Size: info.Size(), Version: commit, SHA256: sha256Pattern.FindString(filepath.Base(blob))})
		}
		return nil
	})
	return objects, r.file, seen
}
