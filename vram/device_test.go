package vram_test

import (
	"bytes"
	"errors"
	"fmt"
	"runtime"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/tierstore/tierstore/internal/cuda"
	"github.com/tierstore/tierstore/vram"
)

const (
	// slow is how long a kernel runs that the host must be able to outrun.
	slow = 200 * time.Millisecond
	page = 4096
)

func TestDeviceContract(t *testing.T) {
	for _, clause := range []struct {
		name string
		test func(*testing.T, vram.Device)
	}{
		{"round trip", roundTrip},
		{"one handle at two addresses", oneHandleAtTwoAddresses},
		{"a stream keeps its order", streamKeepsOrder},
		{"Wait orders two streams", waitOrdersStreams},
		{"Await and Time", awaitAndTime},
		{"Compute copies late", computeCopiesLate},
		{"Memory falls and rises", memoryFallsAndRises},
		{"out of memory", outOfMemory},
	} {
		t.Run(clause.name, func(t *testing.T) { onEachDevice(t, clause.test) })
	}
}

func roundTrip(t *testing.T, dev vram.Device) {
	size := dev.Info().Granule + 4097
	at, data, s := alloc(t, dev, size+3), noise(t, dev, size), newStream(t, dev)
	if at%vram.Alignment != 0 {
		t.Errorf("the address %#x is not aligned", at)
	}
	check(t, dev.Upload(s, at+3, data))
	expect(t, dev, s, at+3, data)
	expect(t, dev, 0, at+103, data[100:201])
}

func oneHandleAtTwoAddresses(t *testing.T, dev vram.Device) {
	size := dev.Info().Granule
	data, s := noise(t, dev, size), newStream(t, dev)
	h, err := dev.Create(size)
	check(t, err)
	first, err := dev.Reserve(2 * size)
	check(t, err)
	second := first + vram.Ptr(size)
	check(t, errors.Join(dev.Map(first, size, h), dev.Map(second, size, h)))

	check(t, dev.Upload(s, first, data))
	expect(t, dev, s, second, data)
	check(t, dev.Unmap(first, size))
	expect(t, dev, s, second, data)

	check(t, errors.Join(dev.Unmap(second, size), dev.Unreserve(first, 2*size), dev.Destroy(h)))
}

func streamKeepsOrder(t *testing.T, dev vram.Device) {
	src, dst := alloc(t, dev, page), alloc(t, dev, page)
	before, after, s := noise(t, dev, page), noise(t, dev, page), newStream(t, dev)
	check(t, dev.Upload(s, src, before))
	check(t, dev.Compute(s, slow/10, dst, src, page))
	check(t, dev.Upload(s, src, after))
	expect(t, dev, s, dst, before)
	expect(t, dev, s, src, after)
}

func waitOrdersStreams(t *testing.T, dev vram.Device) {
	src, dst := alloc(t, dev, page), alloc(t, dev, page)
	before, after := noise(t, dev, page), noise(t, dev, page)
	reader, writer, read := newStream(t, dev), newStream(t, dev), newEvent(t, dev)
	check(t, dev.Upload(reader, src, before))
	check(t, dev.Compute(reader, slow, dst, src, page))
	check(t, dev.Record(read, reader))
	check(t, dev.Wait(writer, read))
	check(t, dev.Record(read, writer)) // a later Record does not move the Wait
	check(t, dev.Upload(writer, src, after))
	expect(t, dev, writer, dst, before)
	expect(t, dev, writer, src, after)
}

func awaitAndTime(t *testing.T, dev vram.Device) {
	s, began, ended := newStream(t, dev), newEvent(t, dev), newEvent(t, dev)
	check(t, dev.Record(began, s))
	check(t, dev.Compute(s, slow, 0, 0, 0))
	check(t, dev.Record(ended, s))
	for _, patience := range []time.Duration{0, time.Millisecond} {
		if fired, err := dev.Await(ended, patience); fired || err != nil {
			t.Fatalf("Await(%v) behind a running kernel = %v, %v", patience, fired, err)
		}
	}
	if fired, err := dev.Await(ended, time.Minute); !fired || err != nil {
		t.Fatalf("a patient Await = %v, %v", fired, err)
	}
	from, err := dev.Time(began)
	check(t, err)
	to, err := dev.Time(ended)
	check(t, err)
	if to-from < slow*9/10 {
		t.Errorf("a kernel of %v ran from %v to %v", slow, from, to)
	}
}

// The tests of reuse rest on this: an unordered write does reach a slow kernel.
func computeCopiesLate(t *testing.T, dev vram.Device) {
	const size = page + 5
	src, dst := alloc(t, dev, size), alloc(t, dev, size)
	before, after := noise(t, dev, size), noise(t, dev, size)
	reader, writer := newStream(t, dev), newStream(t, dev)
	check(t, errors.Join(dev.Upload(reader, src, before), dev.Sync(reader)))
	check(t, dev.Compute(reader, slow, dst, src, size))
	check(t, dev.Upload(writer, src, after))
	expect(t, dev, reader, dst, after)
}

func memoryFallsAndRises(t *testing.T, dev vram.Device) {
	free := func() int64 {
		free, total, err := dev.Memory()
		check(t, err)
		if free < 0 || free > total {
			t.Fatalf("%d of %d bytes are free", free, total)
		}
		return free
	}
	size, before := 32*dev.Info().Granule, free()
	b, err := vram.Alloc(dev, size)
	check(t, err)
	during := free()
	check(t, b.Free())
	// A driver has small allocations of its own.
	if after := free(); before-during < size*9/10 || after-during < size*9/10 {
		t.Errorf("free memory went %d, %d, %d around a buffer of %d bytes", before, during, after, size)
	}
}

func outOfMemory(t *testing.T, dev vram.Device) {
	_, total, err := dev.Memory()
	check(t, err)
	if _, err := vram.Alloc(dev, total+1); !errors.Is(err, vram.ErrOutOfMemory) {
		t.Fatalf("allocating more than the device has: %v", err)
	}
	roundTrip(t, dev)
}

func TestGoroutinesYieldBetweenCalls(t *testing.T) {
	onEachDevice(t, func(t *testing.T, dev vram.Device) {
		const workers = 100
		at, sent, received := alloc(t, dev, workers*page), noise(t, dev, workers*page), noise(t, dev, workers*page)
		var group errgroup.Group
		for i := range workers {
			group.Go(func() error {
				return exercise(dev, at+vram.Ptr(i*page), sent[i*page:][:page], received[i*page:][:page], func() error {
					runtime.Gosched()
					return nil
				})
			})
		}
		check(t, group.Wait())
		if !bytes.Equal(sent, received) {
			t.Error("the bytes did not come back")
		}
	})
}

func TestCallsRestoreTheThreadsContext(t *testing.T) {
	driver, err := cuda.Load(cuda.Library)
	if err != nil {
		t.Skip(err)
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	before, err := driver.Current()
	check(t, err)
	unchanged := func() error {
		if now, err := driver.Current(); err != nil || now != before {
			return errors.Join(err, fmt.Errorf("the thread's context went from %#x to %#x", before, now))
		}
		return nil
	}
	dev := open(t, "cuda:0")
	check(t, exercise(dev, alloc(t, dev, page), noise(t, dev, page), noise(t, dev, page), unchanged))
	if _, err := dev.Create(1); err == nil {
		t.Error("created less than a granule")
	}
	check(t, unchanged())
}

// exercise sends bytes through the device and back, and calls between after each step.
func exercise(dev vram.Device, at vram.Ptr, src, dst []byte, between func() error) error {
	var (
		s       vram.StreamID
		e       vram.Event
		scratch *vram.Buffer
	)
	for i, step := range []func() error{
		func() (err error) { s, err = dev.NewStream(); return err },
		func() (err error) { e, err = dev.NewEvent(false); return err },
		func() (err error) { scratch, err = vram.Alloc(dev, page); return err },
		func() error { return dev.Upload(s, at, src) },
		func() error { return dev.Compute(s, 0, scratch.Ptr, at, page) },
		func() error { return dev.Record(e, s) },
		func() error { return dev.Wait(s, e) },
		func() (err error) { _, err = dev.Await(e, 0); return err },
		func() error { return dev.Download(s, dst, scratch.Ptr) },
		func() error { return dev.Sync(s) },
		func() (err error) { _, _, err = dev.Memory(); return err },
		func() error { return scratch.Free() },
		func() error { return dev.DestroyEvent(e) },
		func() error { return dev.DestroyStream(s) },
	} {
		if err := errors.Join(step(), between()); err != nil {
			return fmt.Errorf("step %d: %w", i, err)
		}
	}
	return nil
}

func TestASecondFreeOrCloseDoesNothing(t *testing.T) {
	for _, name := range []string{"sim", "none"} {
		dev := open(t, name) // which closes it again
		b, err := vram.Alloc(dev, page)
		check(t, err)
		check(t, errors.Join(b.Free(), b.Free(), dev.Close()))
	}
}

func TestOpenRefusesWhatIsNotThere(t *testing.T) {
	for _, name := range []string{"gpu", "0", "cuda:", "cuda:-1", "cuda:x", "cuda:4096", "cuda:99999999999"} {
		if _, err := vram.Open(name); !errors.Is(err, vram.ErrNoDevice) {
			t.Errorf("Open(%q): %v", name, err)
		}
	}
}
