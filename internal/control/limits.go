package control

import (
	"cmp"
	"time"
)

// MaxFiles is how many descriptors one frame can carry: Linux's SCM_MAX_FD.
const MaxFiles = 253

// Limits bound what a peer can cost. The zero value gives the defaults.
type Limits struct {
	Request     int // bytes in a frame to the server: 16 MiB
	Answer      int // bytes in a frame from it: 128 MiB
	Connections int // 128
	Calls       int // in flight on one connection: 256
	InFlight    int // bytes in the bodies of those calls: 64 MiB
	// Stall is how long a peer may take to say hello, to finish a frame that
	// it has begun, or to read one: 10 s. An idle peer may stay for ever.
	Stall time.Duration
}

func (l Limits) orDefaults() Limits {
	return Limits{
		Request: cmp.Or(l.Request, 16<<20), Answer: cmp.Or(l.Answer, 128<<20),
		Connections: cmp.Or(l.Connections, 128), Calls: cmp.Or(l.Calls, 256),
		InFlight: cmp.Or(l.InFlight, 64<<20), Stall: cmp.Or(l.Stall, 10*time.Second),
	}
}
