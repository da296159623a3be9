package hub

import (
	"cmp"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/tierstore/tierstore/internal/home"
	"github.com/tierstore/tierstore/internal/origin"
	"github.com/tierstore/tierstore/internal/text"
)

// settings are those of huggingface_hub, under its names and in its order of precedence.
type settings struct {
	endpoint  *url.URL
	tokenFile string
	cacheDir  string
	offline   bool
}

func readSettings() (settings, error) {
	endpoint, err := url.Parse(strings.TrimRight(cmp.Or(os.Getenv("HF_ENDPOINT"), "https://huggingface.co"), "/"))
	if err != nil || endpoint.Scheme != "https" && endpoint.Scheme != "http" || endpoint.Host == "" || endpoint.User != nil || endpoint.RawQuery != "" {
		return settings{}, fmt.Errorf("%w: HF_ENDPOINT must be like https://host[/path], with no password or query; give a token in HF_TOKEN", origin.ErrURL)
	}
	endpoint.Path = cmp.Or(endpoint.Path, "/")
	root := cmp.Or(os.Getenv("HF_HOME"), filepath.Join(cmp.Or(os.Getenv("XDG_CACHE_HOME"), "~/.cache"), "huggingface"))
	return settings{
		endpoint:  endpoint,
		cacheDir:  expand(cmp.Or(os.Getenv("HF_HUB_CACHE"), os.Getenv("HUGGINGFACE_HUB_CACHE"), filepath.Join(root, "hub"))),
		offline:   isTrue(cmp.Or(os.Getenv("HF_HUB_OFFLINE"), os.Getenv("TRANSFORMERS_OFFLINE"))),
		tokenFile: expand(cmp.Or(os.Getenv("HF_TOKEN_PATH"), filepath.Join(root, "token"))),
	}, nil
}

// readToken returns "" if there is none.
func (s settings) readToken() (string, error) {
	if isTrue(os.Getenv("HF_HUB_DISABLE_IMPLICIT_TOKEN")) {
		return "", nil
	}
	token := strings.TrimSpace(cmp.Or(os.Getenv("HF_TOKEN"), os.Getenv("HUGGING_FACE_HUB_TOKEN")))
	if token == "" {
		saved, _ := os.ReadFile(s.tokenFile) // public models need none
		token = strings.TrimSpace(string(text.Decode(saved)))
	}
	if strings.ContainsFunc(token, func(r rune) bool { return r <= ' ' || r > '~' }) {
		return "", fmt.Errorf("%w: the token holds spaces or characters that no token has; correct HF_TOKEN, or run `hf auth login`", origin.ErrDenied)
	}
	return token, nil
}

func isTrue(value string) bool {
	return slices.Contains([]string{"1", "ON", "YES", "TRUE"}, strings.ToUpper(value))
}

// expand resolves a leading ~, and variables.
func expand(path string) string {
	path, _ = home.Expand(path) // with no home folder, nothing is kept there
	return os.Expand(path, func(name string) string { return cmp.Or(os.Getenv(name), "$"+name) })
}
