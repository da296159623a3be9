package trace

import (
	"bytes"
	"errors"
	"io"
	"reflect"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"
)

func TestRoundTrip(t *testing.T) {
	var out bytes.Buffer
	w := NewWriter(&out)
	w.Group("org/m", "a/\xff", 7, true)
	w.Group("m", "experts.1", 8, false)
	w.Acquire(1, 1<<63, "m", []string{"a", "b"})
	w.Release(1 << 63)
	w.Hint(2, "m", nil)
	w.Pin("m", []string{"a"})
	w.Unpin("m", []string{"b"})
	w.Priority("org/m", -3)
	w.Sleep("m")
	w.Wake("m", nil)
	w.Unload("m")
	w.EndConsumer(2)
	if err := errors.Join(w.Close(), w.Close()); err != nil {
		t.Fatal(err)
	}
	w.Sleep("too late")

	if !strings.HasPrefix(out.String(), `{"version":1}`+"\n") {
		t.Errorf("no version in %q", &out)
	}
	want := []Record{
		{Kind: Declare, Model: "org%2Fm", Group: "org%2Fm/a/%FF", Bytes: 7, Expert: true},
		{Kind: Declare, Model: "m", Group: "m/experts.1", Bytes: 8},
		{Kind: Acquire, Consumer: 1, ID: 1 << 63, HasID: true, Groups: []string{"m/a", "m/b"}},
		{Kind: Release, ID: 1 << 63},
		{Kind: Hint, Consumer: 2, Groups: []string{}},
		{Kind: Pin, Groups: []string{"m/a"}},
		{Kind: Unpin, Groups: []string{"m/b"}},
		{Kind: Priority, Model: "org%2Fm", Priority: -3},
		{Kind: Sleep, Model: "m"},
		{Kind: Wake, Model: "m", Groups: []string{}},
		{Kind: Unload, Model: "m"},
		{Kind: EndConsumer, Consumer: 2},
	}
	if got, _, err := readAll(&out); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, %v\nwant %+v", got, err, want)
	}
}

func TestDistinctNamesStayDistinct(t *testing.T) {
	name := rapid.Map(rapid.SliceOfN(rapid.SampledFrom([]string{"a", "/", "%2F", "\xff", "\xfe", "\uFFFD", `"`, `\`, "\n"}), 0, 3),
		func(parts []string) string { return strings.Join(parts, "") })
	rapid.Check(t, func(t *rapid.T) {
		names := rapid.SliceOfN(name, 4, 4).Draw(t, "names")
		var out bytes.Buffer
		w := NewWriter(&out)
		w.Group(names[0], names[1], 1, false)
		w.Group(names[2], names[3], 1, false)
		closeErr := w.Close()
		got, _, err := readAll(&out)
		if err := errors.Join(err, closeErr); err != nil {
			t.Fatal(err)
		}
		sameModel := names[0] == names[2]
		if (got[0].Model == got[1].Model) != sameModel || (got[0].Group == got[1].Group) != (sameModel && names[1] == names[3]) {
			t.Fatalf("read back as %+v", got)
		}
	})
}

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }

func TestRecordsReachTheDiskBeforeClose(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		written := make(chan string, 2)
		w := NewWriter(writerFunc(func(p []byte) (int, error) {
			written <- string(p)
			return len(p), nil
		}))
		defer w.Close()
		<-written
		w.Release(1)
		time.Sleep(2 * writePause)
		if got := <-written; got != `{"release":1}`+"\n" {
			t.Errorf("got %q", got)
		}
	})
}

func TestStalledDiskStopsRecording(t *testing.T) {
	var out bytes.Buffer
	resume := make(chan struct{})
	w := NewWriter(writerFunc(func(p []byte) (int, error) {
		<-resume
		return out.Write(p)
	}))
	name := strings.Repeat("m", 1<<20)
	for range 3 * maxBacklog / len(name) {
		w.Sleep(name)
	}
	close(resume)
	if err := w.Close(); !errors.Is(err, errBehind) || out.Len() > 2*maxBacklog {
		t.Fatalf("got %v after %d bytes", err, out.Len())
	}
	last := bytes.LastIndexByte(out.Bytes()[:out.Len()-1], '\n')
	if _, warnings, err := readAll(bytes.NewReader(out.Bytes()[last:])); err != nil || len(warnings) != 1 {
		t.Errorf("the last line reads as %q, %v", warnings, err)
	}
}

func TestCloseReportsAFailedWrite(t *testing.T) {
	for returned, want := range map[error]error{syscall.ENOSPC: syscall.ENOSPC, nil: io.ErrShortWrite} {
		w := NewWriter(writerFunc(func([]byte) (int, error) { return 0, returned }))
		w.Release(1)
		if err := w.Close(); !errors.Is(err, want) {
			t.Errorf("got %v, want %v", err, want)
		}
	}
}

func TestNilWriter(t *testing.T) {
	var w *Writer
	w.Release(1)
	if err := w.Close(); err != nil {
		t.Error(err)
	}
}

func BenchmarkWriter(b *testing.B) {
	w, groups := NewWriter(io.Discard), []string{"layers.17"}
	b.ReportAllocs()
	for b.Loop() {
		w.Acquire(1, 12345, "llama", groups)
		w.Release(12345)
	}
	if err := w.Close(); err != nil {
		b.Fatal(err)
	}
}
