package vram

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tierstore/tierstore/internal/health"
)

// SimOptions shape a simulated device. The zero value works.
type SimOptions struct {
	// Name is "sim", the default, or "sim:N", to tell several apart.
	Name string
	// Memory is the device's size in bytes. The default is 4 GiB. Only what is used takes host memory.
	Memory int64
	// Link is the speed of copies to and from the device, in bytes a second.
	// By default they run as fast as the host copies.
	Link float64
	// Granule is the step in which memory comes: a power of two from 64 KiB,
	// the default. NVIDIA's GPUs have 2 MiB.
	Granule int64
	// Fault, if set, is asked before each call, by the name of the Device
	// method. An error fails the call, which then has no effect. One that
	// matches [ErrLost] also loses the device, for good.
	Fault func(call string) error
}

// poison fills simulated memory that holds nothing: fresh, or destroyed while still mapped.
const poison = 0xDB

var poisonGranule = sync.OnceValue(func() []byte { return bytes.Repeat([]byte{poison}, hostGranule) })

// sim is a device made of host memory. Its streams are goroutines, so work
// really runs later, and work that touches an unmapped address fails the
// device for good, as on a GPU.
type sim struct {
	opts     SimOptions
	mem      *hostMemory
	opened   time.Time
	running  sync.WaitGroup
	health   *health.Monitor
	touching sync.RWMutex // read-locked by work while it touches memory

	mu       sync.Mutex
	lastID   uintptr
	streams  map[StreamID]*simStream
	events   map[Event]*simMark // each one's latest record
	mappings map[Ptr]Handle
	mapCount map[Handle]int
	reserved map[Ptr]bool
	pinned   map[*byte]bool
	busy     map[*simStream]bool // those whose goroutine runs
	graphs   map[Graph]*simGraph
	captured map[Event]simPoint // those whose latest record went into a graph
	linkFree time.Time
	crash    error // the first failure of queued work
	closed   bool
}

// NewSim returns a simulated device, for tests and what-ifs. Its Close reports
// whatever was not freed, and queued work that failed.
func NewSim(opts SimOptions) (Device, error) {
	if opts.Name = cmp.Or(opts.Name, "sim"); !isSimName(opts.Name) {
		return nil, unknownDevice(opts.Name)
	}
	opts.Memory, opts.Granule = cmp.Or(opts.Memory, 4<<30), cmp.Or(opts.Granule, hostGranule)
	if opts.Memory < 0 || !(opts.Link >= 0) || opts.Granule < hostGranule || opts.Granule&(opts.Granule-1) != 0 {
		return nil, errors.New("sim: memory and link speed cannot be negative, and the granule is a power of two from 64 KiB")
	}
	mem, err := newHostMemory()
	if err != nil {
		return nil, err
	}
	return &sim{
		opts: opts, mem: mem, opened: time.Now(), health: health.NewMonitor(opts.Name),
		lastID:   uintptr(perThreadStream),
		streams:  map[StreamID]*simStream{0: {}},
		events:   map[Event]*simMark{},
		mappings: map[Ptr]Handle{},
		mapCount: map[Handle]int{},
		reserved: map[Ptr]bool{},
		pinned:   map[*byte]bool{},
		busy:     map[*simStream]bool{},
		graphs:   map[Graph]*simGraph{},
		captured: map[Event]simPoint{},
	}, nil
}

var errInvalid = errors.New("invalid value")

func (s *sim) Info() Info {
	return Info{Name: s.opts.Name, Model: "simulated device", Granule: s.opts.Granule, GPU: -1}
}

func (s *sim) Memory() (free, total int64, err error) {
	err = s.call("Memory", func() error { return nil })
	return s.opts.Memory - s.mem.used(), s.opts.Memory, err
}

func (s *sim) granular(size int64) bool { return size > 0 && size%s.opts.Granule == 0 }

func (s *sim) Reserve(size int64) (at Ptr, err error) {
	err = s.call("Reserve", func() (err error) {
		if !s.granular(size) {
			return errInvalid
		}
		if at, err = s.mem.Reserve(size); err == nil {
			s.reserved[at] = true
		}
		return err
	})
	return at, err
}

func (s *sim) Unreserve(at Ptr, size int64) error {
	return s.free("Unreserve", func() error {
		if !s.reserved[at] {
			return errInvalid
		}
		if err := s.mem.Unreserve(at, size); err != nil {
			return err
		}
		delete(s.reserved, at)
		return nil
	})
}

func (s *sim) Create(size int64) (h Handle, err error) {
	err = s.call("Create", func() (err error) {
		if !s.granular(size) {
			return errInvalid
		}
		h, err = s.mem.createWithin(size, s.opts.Memory)
		return err
	})
	if err != nil {
		return 0, err
	}
	if err := s.poison(h); err != nil {
		return 0, errors.Join(err, s.mem.Destroy(h))
	}
	return h, nil
}

func (s *sim) poison(h Handle) error {
	for off, size := int64(0), s.mem.size(h); off < size; off += hostGranule {
		if _, err := unix.Pwrite(s.mem.fd, poisonGranule(), int64(h)+off); err != nil {
			return fmt.Errorf("sim: %w: %w", ErrOutOfMemory, err)
		}
	}
	return nil
}

func (s *sim) Destroy(h Handle) error {
	return s.free("Destroy", func() error {
		if s.mapCount[h] > 0 {
			// A GPU would keep the memory, unseen by any ledger.
			return errors.Join(errors.New("the memory is still mapped"), s.poison(h))
		}
		delete(s.mapCount, h)
		return s.mem.Destroy(h)
	})
}

func (s *sim) Map(at Ptr, size int64, h Handle) error {
	return s.call("Map", func() error {
		if _, mapped := s.mappings[at]; mapped {
			return errors.New("the address is already mapped")
		}
		if err := s.mem.Map(at, size, h); err != nil {
			return err
		}
		s.mappings[at] = h
		s.mapCount[h]++
		return nil
	})
}

func (s *sim) Unmap(at Ptr, size int64) error {
	return s.free("Unmap", func() error {
		h, mapped := s.mappings[at]
		if !mapped || s.mem.size(h) != size {
			return errInvalid
		}
		if err := s.mem.Unmap(at, size); err != nil {
			return err
		}
		delete(s.mappings, at)
		s.mapCount[h]--
		return nil
	})
}

func (s *sim) Pin(mem []byte) error {
	return s.call("Pin", func() error {
		if len(mem) == 0 || s.pinned[&mem[0]] {
			return errInvalid
		}
		s.pinned[&mem[0]] = true
		return nil
	})
}

func (s *sim) Unpin(mem []byte) error {
	return s.free("Unpin", func() error {
		if len(mem) == 0 || !s.pinned[&mem[0]] {
			return errInvalid
		}
		delete(s.pinned, &mem[0])
		return nil
	})
}

func (s *sim) Close() error {
	s.running.Wait()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return nil
	}
	s.closed = true
	var leaks error
	if used := s.mem.used(); used > 0 || len(s.reserved)+len(s.pinned)+len(s.events)+len(s.graphs)+len(s.streams) > 1 {
		leaks = fmt.Errorf("sim: not freed: %d bytes, %d address ranges, %d pinned buffers, %d events, %d streams, %d graphs",
			used, len(s.reserved), len(s.pinned), len(s.events), len(s.streams)-1, len(s.graphs))
	}
	return errors.Join(s.crash, leaks, s.mem.Close())
}
