package tiered_test

import (
	"context"
	"encoding/json"
	"errors"
	"log/slog"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tierstore/tierstore/internal/control"
	"github.com/tierstore/tierstore/internal/control/wire"
	"github.com/tierstore/tierstore/tiered"
)

// FuzzRequests sends a script of calls and notices, one a line, after which the store must still serve exact bytes.
func FuzzRequests(f *testing.F) {
	const acquire = `acquire {"consumer":1,"lease":1,"model":1,"groups":[1,2]}` + "\n"
	for _, script := range []string{
		acquire + `export {"leases":[1],"slabs":[1,2]}` + "\nrelease [1,2]\n" + `returned {"slabs":[1],"kept":true}`,
		acquire + acquire + "consumer.end 1\ndetach 1\n" + `hits {"1":3}`,
		`hint {"consumer":1,"model":1,"groups":[0,3]}` + "\n" + `priority {"model":1,"priority":2}` + "\npack 1\nleave {}",
		`pin {"attached":1,"groups":["layers.0"]}` + "\n" + `budget {"vram":"128KiB","ram":"1%"}` + "\n" + `unpin {"model":"m"}`,
		`warm {"model":"m"}` + "\n" + `sleep {"model":"m","to":"ram"}` + "\n" + `wake {"attached":1}` + "\n" + `unload {"model":"m"}`,
		`attach {"name":"n","groups":[{"name":"g","parts":[{"tensor":"lm_head.weight","slice":{"dim":0,"start":1,"stop":9}}]}]}`,
		`load {"name":"n","priority":1}` + "\n" + `stats {"reset":true}` + "\nstatus null\ntrace.stop null\ntrace.start null",
	} {
		f.Add(script)
	}
	weights := transformer(f, unit, 2, 2)
	f.Fuzz(func(t *testing.T, script string) {
		opts := tiered.Options{Device: "sim", VRAM: 8 * unit, RAM: 16 * unit, Socket: shortSocket(t), CacheDir: t.TempDir()}
		opts.Logger = slog.New(slog.NewTextHandler(failOnPanic{t}, nil))
		store, err := tiered.Open(opts)
		noError(t, err)
		defer func() { noError(t, store.Close()) }()
		model, err := store.Load(t.Context(), weights.path)
		noError(t, err)

		runScript(t, opts.Socket, weights.path, model.Digest(), script)

		noError(t, store.Audit())
		noError(t, errors.Join(store.SetVRAM(t.Context(), 64*unit), store.SetRAM(t.Context(), opts.RAM)))
		r := &rig{fixture: weights, t: t, consumer: store.Consumer(0)}
		r.model, err = store.Load(t.Context(), weights.path)
		noError(t, err)
		r.use(layer(0))
	})
}

// failOnPanic reads the store's log, since the server contains a panic and goes on.
type failOnPanic struct{ *testing.T }

func (t failOnPanic) Write(line []byte) (int, error) {
	if strings.Contains(string(line), "panic on the control socket") {
		t.Errorf("%s", line)
	}
	return len(line), nil
}

func runScript(t *testing.T, socket, path, digest, script string) {
	var dialed atomic.Pointer[control.Client]
	agree := func(m *control.Message) { // or each recall would wait out its patience
		var r wire.Recalled
		if m.Decode(&r) == nil {
			_ = dialed.Load().Notify(wire.Returned, r)
		}
	}
	dialer := control.Dialer{Versions: wire.Versions, Notices: map[string]func(*control.Message){wire.Recall: agree}}
	client, err := dialer.Dial(t.Context(), socket)
	noError(t, err)
	dialed.Store(client)
	defer client.Close()
	lifeline, ours, err := os.Pipe()
	noError(t, err)
	defer lifeline.Close()
	defer ours.Close()
	attach := wire.AttachParams[tiered.Group]{LoadParams: wire.LoadParams{Path: path}, Digest: digest}
	noError(t, errors.Join(client.Call(t.Context(), wire.Borrow, nil, nil, lifeline), client.Call(t.Context(), wire.Attach, attach, nil)))
	defer func() { _ = client.Call(t.Context(), wire.Leave, nil, nil) }() // the script may have ended the connection

	for line := range strings.Lines(script) {
		method, text, _ := strings.Cut(line, " ")
		var body any = json.RawMessage(text)
		switch method {
		case wire.Release, wire.Detach, wire.EndConsumer, wire.Hits, wire.Returned:
			_ = client.Notify(method, body)
			continue
		case wire.Load, wire.Attach: // never a path or URL of the fuzzer's making
			_ = json.Unmarshal([]byte(text), &attach)
			attach.Path, body = path, &attach
		}
		ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond) // it may wait for its own leases
		_ = client.Call(ctx, method, body, nil)
		cancel()
	}
}
