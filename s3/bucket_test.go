package s3

import (
	"bytes"
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tierstore/tierstore/internal/origin"
)

func list(t *testing.T, url string) (objects []origin.Object, file string, err error) {
	o, err := origin.Open(t.Context(), url)
	if err != nil {
		return nil, "", err
	}
	return o.List(t.Context())
}

// read opens the origin anew, as a process that has only a cached listing would.
func read(t *testing.T, url string, object origin.Object, off, n int64) (string, error) {
	o, err := origin.Open(t.Context(), url)
	must(t, err)
	body, err := o.Get(t.Context(), object, off, n)
	if err != nil {
		return "", err
	}
	defer body.Close()
	data, err := io.ReadAll(body)
	return string(data), err
}

func wantError(t *testing.T, err, kind error, words string) {
	t.Helper()
	if err == nil || kind != nil && !errors.Is(err, kind) || !strings.Contains(err.Error(), words) {
		t.Fatalf("got %v, want %v with %q", err, kind, words)
	}
	for _, secret := range []string{"hush", "KEYID", "Signature="} {
		if strings.Contains(err.Error(), secret) {
			t.Errorf("%q gives away %q", err, secret)
		}
	}
}

func TestTieredAloneLinksNoSDK(t *testing.T) {
	for pkg, want := range map[string]bool{"../tiered": false, ".": true, "../cmd/tierctl": true, "../cmd/libtierstore": true} {
		deps, err := exec.Command("go", "list", "-deps", pkg).Output()
		must(t, err)
		if got := bytes.Contains(deps, []byte("github.com/aws/")); got != want {
			t.Errorf("%s links the SDK: %t, want %t", pkg, got, want)
		}
	}
}

func TestWhatAURLNames(t *testing.T) {
	s := seaweed(t)
	s.makeBucket(t, "public", false)
	s.makeBucket(t, "unlisted", false)
	for _, path := range []string{
		"models/m/a-1-of-2.gguf", "models/m/a-2-of-2.gguf", "models/m/sub/x", "models/m2/other", "models/odd é+%20#/w?.gguf",
		"public/w.gguf", "unlisted/w.gguf",
	} {
		s.put(t, path, []byte(path))
	}
	whole := []string{"a-1-of-2.gguf", "a-2-of-2.gguf", "sub/x"}
	for _, c := range []struct {
		path, root, file string
		names            []string
		env              []string
	}{
		{path: "models/m", root: "models/m/", names: whole},
		{path: "models/m/", root: "models/m/", names: whole, env: []string{"AWS_ENDPOINT_URL", strings.Replace(s.url, "127.0.0.1", "localhost", 1)}},
		{path: "models/m/a-2-of-2.gguf", root: "models/m/", file: "a-2-of-2.gguf", names: whole[:2]},
		{path: "models/m/sub/x", root: "models/m/sub/", file: "x", names: []string{"x"}},
		{path: "models/odd é+%20#", root: "models/odd é+%20#/", names: []string{"w?.gguf"}},
		{path: "public", root: "public/", names: []string{"w.gguf"}, env: []string{anonymousSetting, "true", "AWS_SECRET_ACCESS_KEY", "wrong"}},
		{path: "unlisted/w.gguf", root: "unlisted/", file: "w.gguf", names: []string{"w.gguf"}, env: []string{"AWS_ACCESS_KEY_ID", outsiderKey}},
	} {
		t.Run(c.path, func(t *testing.T) {
			for pair := range slices.Chunk(c.env, 2) {
				t.Setenv(pair[0], pair[1])
			}
			objects, file, err := list(t, "s3://"+c.path)
			must(t, err)
			var names []string
			for _, o := range objects {
				names = append(names, o.Name)
				if got, err := read(t, "s3://"+c.path, o, 2, o.Size-2); got != (c.root + o.Name)[2:] {
					t.Errorf("%s holds %q, %v", o.Name, got, err)
				}
			}
			if file != c.file || !slices.Equal(names, c.names) {
				t.Errorf("got %q of %q, want %q of %q", file, names, c.file, c.names)
			}
		})
	}
}

func TestBadInput(t *testing.T) {
	s := seaweed(t)
	profile := filepath.Join(t.TempDir(), "config")
	must(t, os.WriteFile(profile, []byte("[default]\ncredential_process = echo hush\n"), 0o600))
	for name, c := range map[string]struct {
		path  string
		env   []string
		kind  error
		words string
	}{
		"wrong secret":   {"models/ready", []string{"AWS_SECRET_ACCESS_KEY", "hush-wrong"}, origin.ErrDenied, "credentials are wrong"},
		"unknown key":    {"models/ready", []string{"AWS_ACCESS_KEY_ID", "OTHERKEYID"}, origin.ErrDenied, "credentials are wrong"},
		"no credentials": {"models/ready", []string{"AWS_ACCESS_KEY_ID", ""}, origin.ErrDenied, "no AWS credentials were found"},
		"broken process": {"models/ready", []string{"AWS_ACCESS_KEY_ID", "", "AWS_CONFIG_FILE", profile}, origin.ErrDenied, "get-caller-identity"},
		"no permission":  {"models/ready", []string{"AWS_ACCESS_KEY_ID", outsiderKey}, origin.ErrDenied, "grant them s3:ListBucket"},
		"not public":     {"models/ready", []string{anonymousSetting, "1"}, origin.ErrDenied, "not public"},
		"no bucket":      {"nowhere/m", nil, origin.ErrAbsent, "no bucket nowhere"},
		"empty prefix":   {"models/none/", nil, origin.ErrAbsent, "nothing at or under s3://models/none/"},
		"part of a key":  {"models/rea", nil, origin.ErrAbsent, "nothing at or under"},
		"no name":        {"", nil, origin.ErrURL, "s3://bucket/prefix"},
		"secret in URL":  {"KEYID:hush@models/m", nil, origin.ErrURL, "AWS_ACCESS_KEY_ID"},
		"signed URL":     {"models/m?X-Amz-Signature=hush", nil, origin.ErrURL, "AWS_ACCESS_KEY_ID"},
		"bad setting":    {"models", []string{pathStyleSetting, "maybe"}, origin.ErrURL, "true or false"},
		"bad profile":    {"models", []string{"AWS_PROFILE", "absent"}, origin.ErrURL, "absent"},
		"bad region":     {"models", []string{"AWS_REGION", "us east"}, origin.ErrURL, "AWS_REGION"},
		"bad endpoint":   {"models", []string{"AWS_ENDPOINT_URL", strings.Replace(s.url, "//", "//me:hush@", 1)}, origin.ErrURL, "https://host:port"},
	} {
		t.Run(name, func(t *testing.T) {
			for pair := range slices.Chunk(c.env, 2) {
				t.Setenv(pair[0], pair[1])
			}
			_, _, err := list(t, "s3://"+c.path)
			wantError(t, err, c.kind, c.words)
		})
	}
}

// mock stands in for what AWS and proxies do and SeaweedFS does not.
func mock(t *testing.T, handler http.HandlerFunc) {
	s := httptest.NewServer(handler)
	t.Cleanup(s.Close)
	configure(t, s.URL)
}

func listing(w io.Writer, next string, keys ...string) {
	fmt.Fprintf(w, "<ListBucketResult><IsTruncated>%t</IsTruncated><NextContinuationToken>%s</NextContinuationToken>", next != "", next)
	for _, key := range keys {
		fmt.Fprintf(w, `<Contents><Key>%s</Key><Size>10</Size><ETag>"e"</ETag></Contents>`, key)
	}
	fmt.Fprint(w, "</ListBucketResult>")
}

func serve(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("ETag", `"e"`)
	http.ServeContent(w, r, "", time.Time{}, strings.NewReader("0123456789"))
}

var digits = origin.Object{Name: "w", Size: 10, Version: pin{etag: "e"}.String()}

func TestPagesInAnotherRegion(t *testing.T) {
	var redirects atomic.Int32
	sum := sha256.Sum256([]byte("0123456789"))
	mock(t, func(w http.ResponseWriter, r *http.Request) {
		switch {
		case !strings.Contains(r.Header.Get("Authorization"), "/eu-north-1/"):
			redirects.Add(1)
			w.Header().Set("X-Amz-Bucket-Region", "eu-north-1")
			w.WriteHeader(http.StatusMovedPermanently)
		case r.Method == http.MethodHead:
			w.Header().Set("X-Amz-Checksum-Sha256", base64.StdEncoding.EncodeToString(sum[:]))
			w.Header().Set("X-Amz-Checksum-Type", strings.TrimSuffix(filepath.Base(r.URL.Path), ".gguf"))
			serve(w, r)
		case r.FormValue("continuation-token") == "":
			listing(w, "more", "m/", "m/../out", "m//root", "elsewhere", "m/COMPOSITE.gguf")
		default:
			listing(w, "", "m/FULL_OBJECT.gguf")
		}
	})
	got, _, err := list(t, "s3://b/m")
	must(t, err)
	want := []origin.Object{
		{Name: "COMPOSITE.gguf", Size: 10, Version: digits.Version},
		{Name: "FULL_OBJECT.gguf", Size: 10, Version: digits.Version, SHA256: hex.EncodeToString(sum[:])},
	}
	if !slices.Equal(got, want) || redirects.Load() != 1 {
		t.Errorf("got %v after %d redirects, want %v after 1", got, redirects.Load(), want)
	}
}

func TestAnswersToARange(t *testing.T) {
	for name, c := range map[string]struct {
		handler   http.HandlerFunc
		transient bool
		after     time.Duration
		words     string
	}{
		"whole object": {func(w http.ResponseWriter, r *http.Request) { r.Header.Del("Range"); serve(w, r) }, true, 0, "Range header"},
		"other range":  {func(w http.ResponseWriter, r *http.Request) { r.Header.Set("Range", "bytes=0-2"); serve(w, r) }, true, 0, "Range header"},
		"other ETag":   {func(w http.ResponseWriter, _ *http.Request) { w.Header().Set("ETag", `"f"`) }, false, 0, "was replaced"},
		"deleted":      {http.NotFound, false, 0, "or deleted"},
		"dropped":      {func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }, true, 0, "127.0.0.1"},
		"throttled": {func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Retry-After", "7")
			w.WriteHeader(http.StatusServiceUnavailable)
		}, true, 7 * time.Second, "503"},
		"secret echoed": {func(w http.ResponseWriter, r *http.Request) {
			w.WriteHeader(http.StatusBadRequest)
			fmt.Fprintf(w, "<Error><Code>ExpiredToken</Code><Message>%s</Message></Error>", r.Header.Get("Authorization"))
		}, false, 0, "have expired"},
	} {
		t.Run(name, func(t *testing.T) {
			var requests atomic.Int32
			mock(t, func(w http.ResponseWriter, r *http.Request) { requests.Add(1); c.handler(w, r) })
			t.Setenv("AWS_MAX_ATTEMPTS", "5")
			_, err := read(t, "s3://b/m", digits, 4, 3)
			wantError(t, err, nil, c.words)
			if again, ok := errors.AsType[origin.Transient](err); ok != c.transient || again.After != c.after || requests.Load() != 1 {
				t.Errorf("transient is %t, after %v, with %d requests", ok, again.After, requests.Load())
			}
		})
	}
}

func TestETagWhereVersionsAreDenied(t *testing.T) {
	mock(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Query().Has("versionId") || r.Header.Get("If-Match") == "" {
			w.WriteHeader(http.StatusForbidden)
			return
		}
		serve(w, r)
	})
	versioned := origin.Object{Name: "w", Size: 10, Version: pin{etag: "e", versionID: "v"}.String()}
	if got, err := read(t, "s3://b/m", versioned, 4, 3); got != "456" {
		t.Errorf("got %q, %v", got, err)
	}
}

func TestPrivateAuthority(t *testing.T) {
	s := httptest.NewTLSServer(http.HandlerFunc(serve))
	defer s.Close()
	configure(t, s.URL)
	_, err := read(t, "s3://b/m", digits, 4, 3)
	wantError(t, err, origin.ErrUnreachable, "AWS_CA_BUNDLE")

	bundle := filepath.Join(t.TempDir(), "ca.pem")
	must(t, os.WriteFile(bundle, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: s.Certificate().Raw}), 0o600))
	t.Setenv("AWS_CA_BUNDLE", bundle)
	if got, err := read(t, "s3://b/m", digits, 4, 3); got != "456" {
		t.Errorf("got %q, %v", got, err)
	}
}

func TestPathStyleAndIdentity(t *testing.T) {
	configure(t, "http://store.invalid/") // opening makes no request
	for _, want := range []bool{false, true} {
		t.Setenv(pathStyleSetting, fmt.Sprint(want))
		o, err := open(t.Context(), "s3://b/m/")
		must(t, err)
		if got := o.(*bucket).client.Options().UsePathStyle; got != want || o.Identity() != "s3://b/m at http://store.invalid" {
			t.Errorf("%s has path style %t, want %t", o.Identity(), got, want)
		}
	}
}

func TestRequesterPaysAndAcceptEncodingIsNotSigned(t *testing.T) {
	mock(t, func(w http.ResponseWriter, r *http.Request) {
		if strings.Contains(r.Header.Get("Authorization"), "accept-encoding") || r.Header.Get("Accept-Encoding") != "identity" {
			t.Errorf("%s %s has the headers %v", r.Method, r.URL, r.Header)
		}
		switch {
		case r.Header.Get("X-Amz-Request-Payer") != "requester":
			w.WriteHeader(http.StatusForbidden)
		case r.URL.Query().Has("list-type"):
			listing(w, "", "m/model.safetensors")
		default:
			w.Header().Set("ETag", `"e"`)
			http.ServeContent(w, r, "", time.Time{}, strings.NewReader("0123456789"))
		}
	})
	_, _, err := list(t, "s3://models/m/")
	wantError(t, err, origin.ErrDenied, "AWS_REQUEST_PAYER=requester")

	t.Setenv(payerSetting, "requester")
	objects, _, err := list(t, "s3://models/m/")
	must(t, err)
	if got, err := read(t, "s3://models/m/", objects[0], 2, 3); got != "234" {
		t.Errorf("read %q: %v", got, err)
	}
}
