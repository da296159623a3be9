package tiered_test

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

// roleVariable makes the test binary a client or a server: "ROLE SOCKET PATH".
const roleVariable = "TIERSTORE_TEST_ROLE"

// playRole never returns if this process has a role.
func playRole() {
	words := strings.Split(os.Getenv(roleVariable), "\n")
	if len(words) != 3 {
		return
	}
	go func() { // end with the test, whatever becomes of it
		_, _ = io.Copy(io.Discard, os.Stdin)
		os.Exit(1)
	}()
	fmt.Println(play(words[0], words[1], words[2]))
	os.Exit(1)
}

func play(role, socket, path string) error {
	ctx := context.Background()
	if role == "server" {
		if _, err := tiered.Open(tiered.Options{Device: path, Socket: socket, VRAM: 1 << 30}); err != nil {
			return err
		}
		fmt.Println("ready")
		select {}
	}
	store, err := tiered.Connect(ctx, socket)
	if err != nil {
		return err
	}
	model, err := store.Load(ctx, path)
	if err != nil {
		return err
	}
	c, groups := store.Consumer(0), model.Info().Groups
	if role == "holder" {
		if _, err := c.Acquire(ctx, model, layer(0), layer(1)); err != nil {
			return err
		}
		fmt.Println("ready")
		select {}
	}
	fmt.Println("ready")
	for {
		l, err := c.Acquire(ctx, model, groups[rand.IntN(len(groups))].Name)
		if err != nil {
			return err
		}
		if err := errors.Join(store.Device().Compute(0, 200*time.Microsecond, 0, 0, 0), l.Release()); err != nil {
			return err
		}
	}
}

type process struct{ *exec.Cmd }

func start(t *testing.T, role, socket, path string) process {
	t.Helper()
	p := process{exec.Command(os.Args[0])}
	p.Env = append(os.Environ(), roleVariable+"="+role+"\n"+socket+"\n"+path)
	_, err := p.StdinPipe()
	noError(t, err)
	out, err := p.StdoutPipe()
	noError(t, errors.Join(err, p.Start()))
	t.Cleanup(p.kill)
	if line, _ := bufio.NewReader(out).ReadString('\n'); line != "ready\n" {
		t.Fatalf("the %s said %q", role, line)
	}
	return p
}

func (p process) kill() {
	if p.ProcessState == nil {
		_ = p.Process.Kill()
		_ = p.Wait()
	}
}

func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(30 * time.Second); !done(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("it never came about that %s", what)
		}
	}
}

func openDescriptors(t *testing.T) int {
	t.Helper()
	open, err := os.ReadDir("/proc/self/fd")
	noError(t, err)
	return len(open)
}

func onSimAndGPU(t *testing.T, test func(*testing.T, vram.Device)) {
	onDevices(t, func(t *testing.T, dev vram.Device) {
		if strings.Contains(t.Name(), connected) {
			t.Skip("the test makes its own connections")
		}
		test(t, dev)
	})
}

func TestKilledClientsLeakNothing(t *testing.T) {
	onSimAndGPU(t, func(t *testing.T, dev vram.Device) {
		kills := 200
		if dev.Info().GPU >= 0 {
			kills = 10
		}
		f := transformer(t, dev.Info().Granule, 6, 3)
		server := newServed(t, f, tiered.Options{Backend: dev, VRAM: f.bytes * 3 / 4, RAM: 2 * f.bytes})
		survivor := server.client(f)
		idle := func() (descriptors int, free int64) {
			eventually(t, "nothing is leased", func() bool { return survivor.model.Sleep(t.Context(), stats.NVMe) == nil })
			return openDescriptors(t), server.freeOnDevice()
		}
		survivor.pass()
		descriptors, free := idle()

		ctx, stop := context.WithCancel(t.Context())
		survived := make(chan error)
		go func() {
			var err error
			for groups := survivor.model.Info().Groups; err == nil && ctx.Err() == nil; {
				err = survivor.try(t.Context(), groups[rand.IntN(len(groups))].Name)
			}
			survived <- err
		}()
		for range kills {
			victim := start(t, "worker", server.socket, f.path)
			time.Sleep(rand.N(10 * time.Millisecond))
			victim.kill()
		}
		stop()
		noError(t, <-survived)
		eventually(t, "all memory and descriptors are back", func() bool {
			descriptorsNow, freeNow := idle()
			return descriptorsNow <= descriptors && freeNow >= free
		})
	})
}

func TestAHungClientIsShownAndHoldsUpNobody(t *testing.T) {
	t.Parallel()
	const size = 64 << 10
	f := evenLayers(t, 6, size)
	server := newServed(t, f, tiered.Options{Device: "sim", VRAM: 4 * size})
	hung := start(t, "holder", server.socket, f.path)
	noError(t, hung.Process.Signal(syscall.SIGSTOP))

	holders := server.store.Status().Models[0].Groups[1].Holders
	if !slices.ContainsFunc(holders, func(h string) bool { return strings.Contains(h, fmt.Sprint("pid ", hung.Process.Pid)) }) {
		t.Errorf("the holders are %q", holders)
	}
	if clients := server.store.Status().Clients; len(clients) != 1 || clients[0].MappedBytes != 2*size {
		t.Errorf("the clients are %+v", clients)
	}
	greedy, waiting := server.client(f), make(chan error)
	go func() { waiting <- greedy.try(t.Context(), layer(2), layer(3), layer(4)) }()
	modest := server.client(f)
	for range 3 {
		modest.pass()
	}
	hung.kill()
	noError(t, <-waiting)
}

func TestLeasesOutliveTheServer(t *testing.T) {
	onSimAndGPU(t, func(t *testing.T, dev vram.Device) {
		f, socket := evenLayers(t, 2, dev.Info().Granule), shortSocket(t)
		for range 2 {
			server := start(t, "server", socket, dev.Info().Name)
			store, err := tiered.Connect(t.Context(), socket)
			noError(t, err)
			model, err := store.Load(t.Context(), f.path)
			noError(t, err)
			c := store.Consumer(0)
			l, err := c.Acquire(t.Context(), model, layer(0))
			noError(t, err)

			server.kill()
			_, err = c.Acquire(t.Context(), model, layer(1))
			wantError(t, err, tiered.ErrDisconnected, "connect again")
			noError(t, f.verify(t.Context(), l))
			noError(t, errors.Join(l.Release(), store.Close()))
		}
	})
}
