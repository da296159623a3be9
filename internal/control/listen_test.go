package control

import (
	"errors"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func leaveStale(t *testing.T, path string) {
	l, err := net.ListenUnix("unix", &net.UnixAddr{Name: path})
	noError(t, err)
	l.SetUnlinkOnClose(false)
	noError(t, l.Close())
}

func TestOneOfManyReplacesAStaleSocket(t *testing.T) {
	path := tempSocket(t)
	for range 20 {
		leaveStale(t, path)
		_, err := Dialer{}.Dial(t.Context(), path)
		wantError(t, err, ErrNoServer, path)

		started := make(chan *Server)
		for range 8 {
			go func() {
				s, err := Listen(path, Service{Versions: one})
				if err != nil && !errors.Is(err, ErrInUse) {
					t.Error(err)
				}
				started <- s
			}()
		}
		var winners []*Server
		for range 8 {
			if s := <-started; s != nil {
				winners = append(winners, s)
			}
		}
		if info, err := os.Lstat(path); len(winners) != 1 || err != nil || info.Mode() != fs.ModeSocket|0o600 {
			t.Fatalf("%d servers, on %v (%v)", len(winners), info, err)
		}
		c := connect(t, path, Dialer{})
		noError(t, winners[0].Close())
		wantError(t, c.Call(t.Context(), "any", nil, nil), ErrDisconnected, "the server closed")
		if left, err := os.ReadDir(filepath.Dir(path)); err != nil || len(left) > 0 {
			t.Fatalf("left %v behind (%v)", left, err)
		}
	}
}

func TestPathsThatAreRefused(t *testing.T) {
	file, live := tempSocket(t), serve(t, Service{})
	noError(t, os.WriteFile(file, []byte("kept"), 0o600))
	noError(t, os.Symlink(live, file+".link"))
	for path, words := range map[string]string{
		live: "in use by another server", file: "not a socket", file + ".link": "not a socket", "": "no path",
		file + ".absent/s": "choose a folder that exists", file + strings.Repeat("x", 100): "Linux allows 107",
	} {
		_, err := Listen(path, Service{})
		wantError(t, err, nil, words)
	}
	if data, err := os.ReadFile(file); string(data) != "kept" {
		t.Errorf("the file holds %q (%v)", data, err)
	}
	echo(t, connect(t, live, Dialer{}), "alive")
}

func TestCloseLeavesASuccessorsSocket(t *testing.T) {
	path := tempSocket(t)
	first, err := Listen(path, Service{Versions: one})
	noError(t, errors.Join(err, os.Remove(path)))
	second, err := Listen(path, Service{Versions: one})
	noError(t, errors.Join(err, first.Close()))
	defer second.Close()
	if c := connect(t, path, Dialer{}); c.Version != 1 {
		t.Errorf("version %d", c.Version)
	}
}
