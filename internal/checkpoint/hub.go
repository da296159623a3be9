package checkpoint

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/tierstore/tierstore/internal/text"
)

// The Hugging Face cache keeps a repository in models--ORG--NAME. There,
// refs/main names a folder in snapshots, whose files are links into blobs.
const hubRepoPrefix = "models--"

var hubIDPattern = regexp.MustCompile(`^\w[\w.-]*/\w[\w.-]*(@[^?#\s]+)?$`)

// IsHubID reports whether path reads like org/name[@revision].
func IsHubID(path string) bool {
	return hubIDPattern.MatchString(path) && !isWeightName(path) && !isIndexName(path)
}

// hintAtHub adds to the error for an absent path that may be a hub's id, even
// one that has since been joined to the working directory.
func hintAtHub(path string, err error) error {
	if dir, _ := os.Getwd(); dir != "" {
		path = strings.TrimPrefix(path, dir+"/")
	}
	if errors.Is(err, fs.ErrNotExist) && IsHubID(path) {
		return fmt.Errorf("%w; for the model on the Hugging Face hub, write hf://%s", err, path)
	}
	return err
}

func isHubRepo(dir string) bool {
	has := func(name string) bool { return isDir(filepath.Join(dir, name)) }
	return has("snapshots") && (has("refs") || has("blobs") || strings.HasPrefix(filepath.Base(dir), hubRepoPrefix))
}

// hubSnapshot returns the snapshot that refs/main names or, if the repository
// was fetched by another revision, its only one.
func hubSnapshot(repo string) (string, error) {
	const remedy = "give the folder of a snapshot, or download the model again"
	snapshots := filepath.Join(repo, "snapshots")
	ref, err := readFile(localDir(repo), "refs/main", maxNameBytes)
	if err == nil {
		commit := strings.TrimSpace(string(text.Decode(ref)))
		if !staysInFolder(commit) || !isDir(filepath.Join(snapshots, commit)) {
			return "", inFile(repo, refuse(remedy, "refs/main names the snapshot %q, which is missing", commit))
		}
		return filepath.Join(snapshots, commit), nil
	}
	if !absent(err) {
		return "", err
	}
	found, err := localDir(snapshots).read()
	switch {
	case err != nil:
		return "", err
	case len(found.subfolders) == 0:
		return "", inFile(repo, refuse(downloadAgain, "the repository has no snapshot"))
	case len(found.subfolders) > 1:
		return "", inFile(repo, refuse(remedy, "refs/main is missing, and there are several snapshots: %s", list(found.subfolders)))
	}
	return filepath.Join(snapshots, found.subfolders[0]), nil
}

// hubName returns ORG/NAME if the absolute path dir is in a snapshot, followed
// by the subfolder if there is one.
func hubName(dir string) (string, bool) {
	parts := strings.Split(dir, "/")
	for i := len(parts) - 3; i >= 0; i-- {
		if repo, ok := strings.CutPrefix(parts[i], hubRepoPrefix); ok && parts[i+1] == "snapshots" {
			return filepath.Join(strings.Replace(repo, "--", "/", 1), filepath.Join(parts[i+3:]...)), true
		}
	}
	return "", false
}

// linksToHubBlob looks at one link only, since blobs may in turn be links to a
// store that several repositories share.
func linksToHubBlob(path string) bool {
	target, err := os.Readlink(path)
	if err != nil {
		return false
	}
	if !filepath.IsAbs(target) {
		dir, err := realPath(filepath.Dir(path))
		if err != nil {
			return false
		}
		target = dir + "/" + target // not Join: ".." after a link is the kernel's to resolve
	}
	blobs, _ := filepath.Split(target)
	repo, folder := filepath.Split(strings.TrimSuffix(blobs, "/"))
	return folder == "blobs" && isDir(repo+"snapshots")
}
