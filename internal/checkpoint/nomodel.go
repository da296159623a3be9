package checkpoint

import (
	"path/filepath"
	"slices"
	"strings"
)

var (
	unfinishedExts = []string{".incomplete", ".part", ".partial", ".crdownload", ".download", ".tmp", ".aria2"}
	pickleExts     = []string{".bin", ".pt", ".pth", ".ckpt", ".pkl"}
	foreignExts    = []string{".h5", ".keras", ".onnx", ".msgpack", ".tflite", ".npz", ".ot"}
)

// holdsWeights tells by content whether a file of any name is weights.
func (f *folder) holdsWeights(name string) bool {
	head, err := readHead(f.dir, name)
	return err == nil && sniff(head) != "" && !hasExt(name, unfinishedExts)
}

// noModel says what a folder holds in place of a model.
func (f *folder) noModel() error {
	dir := f.dir.String()
	if names := withExt(f.files, unfinishedExts); len(names) > 0 {
		return inFile(dir, refuse("finish the download", "the weights are missing, and a download is incomplete: %s", list(names)))
	}
	if names := slices.DeleteFunc(slices.Clone(f.subfolders), f.lacksModel); len(names) > 0 {
		return inFile(dir, refuse("give the path of one of them", "there are no weights here, but there are in these subfolders: %s", list(names)))
	}
	if names := withExt(f.files, pickleExts); len(names) > 0 {
		return inFile(dir, refuse(convert, "there is no safetensors or GGUF file, only what is named like a PyTorch pickle, "+
			"which is never loaded because it can run code: %s", list(names)))
	}
	if names := withExt(f.files, foreignExts); len(names) > 0 {
		return inFile(dir, refuse(convert, "there is no safetensors or GGUF file, only other formats: %s", list(names)))
	}
	if i := slices.IndexFunc(f.special, isWeightName); i >= 0 {
		return inFile(dir, refuse(giveWeights, "%s is a pipe, socket or device, not a regular file", f.special[i]))
	}
	if len(f.files)+len(f.special)+len(f.subfolders) == 0 {
		return inFile(dir, refuse(giveWeights, "the folder is empty"))
	}
	return inFile(dir, refuse(giveWeights, "the folder holds no safetensors or GGUF file"))
}

func (f *folder) lacksModel(subfolder string) bool {
	sub, err := f.dir.sub(subfolder).read()
	local, isLocal := f.dir.(localDir)
	return err != nil || !slices.ContainsFunc(sub.files, isWeightName) && (!isLocal || !isHubRepo(local.path(subfolder)))
}

func hasExt(name string, exts []string) bool {
	return slices.Contains(exts, strings.ToLower(filepath.Ext(name)))
}

func withExt(names, exts []string) []string {
	return slices.DeleteFunc(slices.Clone(names), func(name string) bool { return !hasExt(name, exts) })
}
