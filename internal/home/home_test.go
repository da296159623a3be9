package home

import (
	"os/user"
	"strings"
	"testing"
)

func TestExpand(t *testing.T) {
	root, err := user.Lookup("root")
	if err != nil {
		t.Fatal(err)
	}
	t.Setenv("HOME", "/home/ada")
	for path, want := range map[string]string{
		"~": "/home/ada", "~/": "/home/ada/", "~/link/../x": "/home/ada/link/../x", "~root/x": root.HomeDir + "/x",
		"": "", "./~/x": "./~/x", "a/~": "a/~", "~draft.gguf": "~draft.gguf", "hf://org/~": "hf://org/~",
	} {
		if got, err := Expand(path); got != want || err != nil {
			t.Errorf("%q gives %q (%v), want %q", path, got, err, want)
		}
	}
	t.Setenv("HOME", "")
	if _, err := Expand("~/x"); err == nil || !strings.Contains(err.Error(), "$HOME") {
		t.Errorf("without a home folder: %v", err)
	}
}
