package s3

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"testing"

	"github.com/tierstore/tierstore/internal/checkpoint/synth"
	"github.com/tierstore/tierstore/internal/origin"
	"github.com/tierstore/tierstore/internal/origin/origintest"
	"github.com/tierstore/tierstore/tiered"
)

const layers, layerBytes = 4, 128 << 10

// weights returns a safetensors file whose bytes follow from the seed.
func weights(t *testing.T, seed uint64) []byte {
	var tensors []synth.Tensor
	for i := range layers {
		tensors = append(tensors, synth.Tensor{Name: fmt.Sprintf("layers.%d.w", i), DType: "U8", Shape: []int64{layerBytes}})
	}
	path := filepath.Join(t.TempDir(), "model.safetensors")
	must(t, synth.Write(path, tensors, synth.Noise(seed)))
	data, err := os.ReadFile(path)
	must(t, err)
	return data
}

type loaded struct {
	*tiered.Model
	store *tiered.Store
}

func load(t *testing.T, url string) (loaded, error) {
	store, err := tiered.Open(tiered.Options{Device: "none", RAM: 64 << 20})
	must(t, err)
	t.Cleanup(func() { must(t, store.Close()) })
	model, err := store.Load(t.Context(), url)
	return loaded{model, store}, err
}

// verify fails the test on a wrong byte, and returns any error.
func (m loaded) verify(t *testing.T, seed uint64) error {
	t.Helper()
	c, got, want := m.store.Consumer(0), make([]byte, layerBytes), make([]byte, layerBytes)
	defer c.Close()
	for i := range layers {
		lease, err := c.Acquire(t.Context(), m.Model, fmt.Sprintf("layers.%d", i))
		if err != nil {
			return err
		}
		tensor, err := lease.Tensor(fmt.Sprintf("layers.%d.w", i))
		must(t, err)
		must(t, lease.ReadAt(t.Context(), got, tensor, 0))
		if synth.Noise(seed)(i, 0, want); !bytes.Equal(got, want) {
			t.Errorf("layer %d has wrong bytes", i)
		}
		must(t, lease.Release())
	}
	return nil
}

func TestPullThenOpenWithTheServerDown(t *testing.T) {
	s := seaweed(t)
	s.put(t, "models/pulled/model.safetensors", weights(t, 1))
	s.put(t, "models/pulled/config.json", []byte("{}"))
	target, err := url.Parse(s.url)
	must(t, err)
	front := httptest.NewServer(httputil.NewSingleHostReverseProxy(target))
	defer front.Close()
	t.Setenv("AWS_ENDPOINT_URL", front.URL)

	for _, down := range []bool{false, true} {
		for _, path := range []string{"s3://models/pulled", "s3://models/pulled/model.safetensors"} {
			m, err := load(t, path)
			must(t, err)
			dir := t.TempDir()
			must(t, errors.Join(m.Pull(t.Context(), nil), m.SaveFiles(t.Context(), dir, "*.json"), m.verify(t, 1)))
			saved, _ := os.ReadDir(dir)
			if config, err := os.ReadFile(filepath.Join(dir, "config.json")); string(config) != "{}" || len(saved) != 1 {
				t.Errorf("%s, down %t: saved %v, with %q, %v", path, down, saved, config, err)
			}
			wantError(t, m.SaveFiles(t.Context(), dir, "["), tiered.ErrArgument, "bracket")
		}
		front.Close()
	}
}

func TestReplacedUnderALoadedModel(t *testing.T) {
	s := seaweed(t)
	for bucket, versioned := range map[string]bool{"models": false, "versioned": true} {
		s.makeBucket(t, bucket, versioned)
		s.put(t, bucket+"/replaced/model.safetensors", weights(t, 1))
		before, err := load(t, "s3://"+bucket+"/replaced")
		must(t, err)
		s.put(t, bucket+"/replaced/model.safetensors", weights(t, 2))

		if err := before.verify(t, 1); versioned {
			must(t, err)
		} else {
			wantError(t, err, tiered.ErrChanged, "was replaced")
		}
		after, err := load(t, "s3://"+bucket+"/replaced")
		must(t, err)
		must(t, after.verify(t, 2))
	}
}

func TestThroughFaults(t *testing.T) {
	s := seaweed(t)
	s.makeBucket(t, "public", false)
	s.put(t, "public/faults/model.safetensors", weights(t, 1))
	t.Setenv(origin.TimeoutVariable, "400ms")
	for _, fault := range origintest.Faults {
		t.Run(string(fault), func(t *testing.T) {
			if fault == origintest.Stall || fault == origintest.Silence { // each is waited out
				t.Setenv(origin.TimeoutVariable, "150ms")
			}
			// The first of each kind of request meets the fault, and so does one in eight of the rest.
			met, sometimes := map[string]bool{}, origintest.Random(1, 0.125, fault)
			proxy := origintest.NewProxy(t, s.url, origintest.Weather{Fault: func(r *http.Request) origintest.Fault {
				if kind := r.Method + r.URL.Path; !met[kind] {
					met[kind] = true
					return fault
				}
				return sometimes(r)
			}})
			t.Setenv("AWS_ENDPOINT_URL", proxy.URL)
			// A signature covers the range, so the server would refuse one that was changed.
			t.Setenv(anonymousSetting, fmt.Sprint(fault == origintest.IgnoreRange || fault == origintest.WrongRange))
			m, err := load(t, "s3://public/faults")
			must(t, err)
			must(t, m.verify(t, 1))
			if m.store.Stats().OriginRetries == 0 {
				t.Error("no retry was counted")
			}
		})
	}
	t.Run("without end", func(t *testing.T) {
		proxy := origintest.NewProxy(t, s.url, origintest.Weather{})
		t.Setenv("AWS_ENDPOINT_URL", proxy.URL)
		m, err := load(t, "s3://public/faults")
		must(t, err)
		proxy.Set(origintest.Weather{Fault: origintest.Random(1, 1, origintest.ServerError)})
		wantError(t, m.verify(t, 1), tiered.ErrOrigin, "503")
		proxy.Set(origintest.Weather{})
		must(t, m.verify(t, 1))
	})
}

func TestErrorsReachTheStore(t *testing.T) {
	seaweed(t)
	_, err := load(t, "s3://nowhere/m")
	wantError(t, err, fs.ErrNotExist, "no bucket")
	_, err = load(t, "s3://KEYID:hush@models/m")
	wantError(t, err, tiered.ErrArgument, "s3://bucket/prefix")
	t.Setenv("AWS_SECRET_ACCESS_KEY", "hush-wrong")
	_, err = load(t, "s3://models/m")
	wantError(t, err, tiered.ErrOrigin, "credentials are wrong")
}
