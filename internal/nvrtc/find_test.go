package nvrtc

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func TestSearchOrder(t *testing.T) {
	root := filepath.Join(t.TempDir(), "[odd]")
	want := []string{
		"toolkit/lib64/libnvrtc.so.12",
		"conda/lib/libnvrtc.so.12",
		"venv/lib/python3.12/site-packages/nvidia/cu13/lib/libnvrtc.so.13",
		"venv/lib/python3.12/site-packages/nvidia/cuda_nvrtc/lib/libnvrtc.so.12",
		"conda/lib/python3.11/site-packages/nvidia/cuda_nvrtc/lib/libnvrtc.so.12",
		"usr/local/lib/python3.10/dist-packages/nvidia/cu13/lib/libnvrtc.so.13",
		"home/.local/lib/python3.10/site-packages/nvidia/cu13/lib/libnvrtc.so.13",
	}
	for _, name := range slices.Concat(want, []string{"usr/bin/python3", "toolkit/lib64/libnvrtc-builtins.so.12.0"}) {
		path := filepath.Join(root, name)
		if err := os.MkdirAll(filepath.Dir(path), 0o777); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(path, nil, 0o777); err != nil {
			t.Fatal(err)
		}
	}
	for name, dir := range map[string]string{
		"CUDA_HOME": "toolkit", "VIRTUAL_ENV": "venv", "CONDA_PREFIX": "conda", "PATH": "usr/bin", "HOME": "home",
	} {
		t.Setenv(name, filepath.Join(root, dir))
	}

	var got []string
	for path := range candidates {
		if name, ours := strings.CutPrefix(path, root+"/"); ours {
			got = append(got, name)
		}
	}
	if !slices.Equal(got, want) {
		t.Errorf("got %q", got)
	}
}
