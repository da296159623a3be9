package remote

import (
	"crypto/sha256"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tierstore/tierstore/internal/checkpoint"
	"github.com/tierstore/tierstore/internal/origin"
	"github.com/tierstore/tierstore/internal/origin/origintest"
	"github.com/tierstore/tierstore/nvme"
)

func TestURLsFindTheModel(t *testing.T) {
	r := newRig(t, 1, 10)
	const one, two = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
	commit := r.Commit(map[string][]byte{
		one: safetensors(t, 0, 1, 10), two: safetensors(t, 1, 1, 10), "model.onnx": {1}, "a b/100% q.safetensors": r.data,
		"model.safetensors.index.json": fmt.Appendf(nil, `{"weight_map": {"model.layers.0.weight": %q, "model.layers.1.weight": %q}}`, one, two),
		"../../model.safetensors":      r.data, "/model.safetensors": r.data,
	})
	for tail, want := range map[string]string{
		"": "org/model 2", "/": "org/model 2", "@" + commit: "org/model 2", "/" + two: "org/model 2",
		"@refs/pr/1/a b": "org/model/a b 1", "@refs%2Fpr%2F1/a b/100% q.safetensors": "100% q 1",
	} {
		m, err := r.tryOpen(origintest.Model + tail)
		must(t, err)
		if got := fmt.Sprint(m.Name, " ", len(m.Files)); got != want || !strings.HasPrefix(m.Files[0].Name(), origintest.Model) {
			t.Errorf("%q gave %q, in %s; want %q", tail, got, m.Files[0].Name(), want)
		}
	}
}

func TestRefusals(t *testing.T) {
	for title, c := range map[string]struct {
		url, variable, value string
		kind                 error
		words                string
	}{
		"no name":      {"hf://gpt2", "", "", origin.ErrURL, "hf://org/name"},
		"dots":         {origintest.Model + "/../x", "", "", origin.ErrURL, "hf://org/name"},
		"dot revision": {origintest.Model + "@..%2F..", "", "", origin.ErrURL, "hf://org/name"},
		"query":        {origintest.Model + "?token=s3cret", "", "", origin.ErrURL, "hf://org/name"},
		"scheme":       {"https://127.0.0.1/x?s3cret", "", "", origin.ErrURL, "not supported"},
		"no SDK":       {"s3://bucket/prefix", "", "", origin.ErrURL, "import"},
		"endpoint":     {origintest.Model, "HF_ENDPOINT", "http://me:s3cret@127.0.0.1", origin.ErrURL, "HF_ENDPOINT"},
		"timeout":      {origintest.Model, origin.TimeoutVariable, "soon", origin.ErrURL, "such as 20s"},
		"absent":       {"hf://org/other", "", "", fs.ErrNotExist, "if it is private"},
		"revision":     {origintest.Model + "@v9", "", "", fs.ErrNotExist, `revision "v9"`},
		"file":         {origintest.Model + "/x.gguf", "", "", fs.ErrNotExist, "hf://org/model/x.gguf"},
		"no weights":   {origintest.Model + "/config.json", "HF_TOKEN", "s3cret", checkpoint.ErrInvalid, "weight_map"},
		"gated":        {origintest.Model, "", "", origin.ErrDenied, "accept its terms"},
		"bad token":    {origintest.Model, "HF_TOKEN", "s3cret-old", origin.ErrDenied, "rejects the token"},
		"torn token":   {origintest.Model, "HF_TOKEN", "s3cret\nx", origin.ErrDenied, "HF_TOKEN"},
		"offline":      {origintest.Model, "HF_HUB_OFFLINE", "yes", origin.ErrUnreachable, "tierctl pull"},
	} {
		t.Run(title, func(t *testing.T) {
			r := newRig(t, 1, 10)
			if r.Token = "s3cret"; c.variable != "" {
				t.Setenv(c.variable, c.value)
			}
			_, err := r.tryOpen(c.url)
			wantError(t, err, c.kind, c.words)
		})
	}
}

func TestTokenFileAndSignedAddresses(t *testing.T) {
	r := newRig(t, 3, mib)
	r.Token = "s3cret"
	must(t, os.WriteFile(filepath.Join(os.Getenv("HF_HOME"), "token"), []byte("\xff\xfes\x003\x00c\x00r\x00e\x00t\x00\n\x00"), 0o600)) // as PowerShell writes it
	f := r.open().Files[0]
	read := func(piece int) { must(t, f.Read(nvme.Span{Dst: make([]byte, 1), Off: pieceStart(piece)})) }
	read(1)
	r.Expire()
	read(2)
	read(3)
	if got := r.Resolves.Load(); got != 2 {
		t.Errorf("the hub was asked for %d addresses, want one and its renewal", got)
	}
}

func TestAChangeIsAnErrorAndNeverAMix(t *testing.T) {
	r := newRig(t, 2, mib)
	old := r.open().Files[0]
	r.data = safetensors(t, 5, 2, mib)
	r.Commit(map[string][]byte{weights: r.data})
	wantError(t, readAll(t, old, nil), nvme.ErrChanged, "load the model again")
	must(t, r.read())
}

func TestCachedModelOpensWithTheOriginDown(t *testing.T) {
	r := newRig(t, 2, mib)
	must(t, r.pull())
	t.Setenv("HF_TOKEN", "s3cret-revoked")
	_, err := r.tryOpen(origintest.Model)
	wantError(t, err, origin.ErrDenied, "token") // a refusal is no outage

	r.impatient()
	for _, outage := range []func(){
		func() { r.api.Set(origintest.Weather{Fault: origintest.Random(0, 1, origintest.Silence)}) },
		func() {
			r.api.Set(origintest.Weather{Fault: origintest.Random(0, 1, origintest.Throttle), RetryAfter: "60"})
		},
		func() { r.api.Set(origintest.Weather{}); r.Close() },
		func() { t.Setenv("HF_HUB_OFFLINE", "1") },
	} {
		outage()
		m := r.open()
		must(t, readAll(t, m.Files[0], r.data))
		if len(m.Warnings) != 1 || !strings.Contains(m.Warnings[0], "as it was last seen") {
			t.Errorf("warnings = %q", m.Warnings)
		}
	}
}

func TestTheHubsOwnCacheIsUsed(t *testing.T) {
	r := newRig(t, 2, mib)
	commit, hash := r.Commit(map[string][]byte{weights: r.data}), fmt.Sprintf("%x", sha256.Sum256(r.data))
	repo := filepath.Join(os.Getenv("HF_HOME"), "hub", "models--org--model")
	for _, dir := range []string{"blobs", "refs", "snapshots/" + commit} {
		must(t, os.MkdirAll(filepath.Join(repo, dir), 0o755))
	}
	blob := filepath.Join(repo, "blobs", hash)
	must(t, os.WriteFile(blob, r.data, 0o644))
	must(t, os.WriteFile(filepath.Join(repo, "refs", "main"), []byte("\uFEFF"+commit+"\r\n"), 0o644))
	must(t, os.Symlink("../../blobs/"+hash, filepath.Join(repo, "snapshots", commit, weights)))
	for _, offline := range []string{"1", ""} {
		t.Setenv("HF_HUB_OFFLINE", offline)
		must(t, r.pull())
		must(t, r.read())
	}
	if r.Served.Load() > 0 || len(r.pieces()) > 0 {
		t.Errorf("fetched %d bytes, into %d pieces", r.Served.Load(), len(r.pieces()))
	}
	r.data[mib] ^= 1
	must(t, os.WriteFile(blob, r.data, 0o644))
	wantError(t, r.read(), ErrOrigin, "delete that")
}
