package tiered

import (
	"errors"
	"fmt"

	"github.com/tierstore/tierstore/vram"
)

// maxConsumers bounds the streams that one client can make the server create.
const maxConsumers = 1024

// standIn acquires for one of a client's consumers. held and ended are guarded by borrower.mu.
type standIn struct {
	*Consumer
	stream vram.StreamID
	held   int // leases that the client has been told of
	ended  bool
}

func (b *borrower) consumer(id int) (*Consumer, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	switch c := b.consumers[id]; {
	case b.ended || c != nil && c.ended:
		return nil, errConsumerClosed
	case c != nil:
		return c.Consumer, nil
	case len(b.consumers) >= maxConsumers:
		return nil, fmt.Errorf("%w: a client may have %d consumers; close some", ErrArgument, maxConsumers)
	}
	s := b.store
	stream, err := s.dev.NewStream()
	if err != nil {
		return nil, err
	}
	c := s.newConsumer(vram.Attach(s.dev, stream, s.counters), clientID{b.name, id})
	b.consumers[id] = &standIn{Consumer: c, stream: stream}
	return c, nil
}

func (b *borrower) endConsumer(id int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if c := b.consumers[id]; c != nil {
		c.ended = true
		b.tidyConsumer(id)
	}
}

// tidyConsumer closes a stand-in once its leases are gone.
func (b *borrower) tidyConsumer(id int) {
	if c := b.consumers[id]; c.ended && c.held == 0 {
		delete(b.consumers, id)
		b.store.borrowers.running.Go(c.close)
	}
}

func (c *standIn) close() {
	for errors.Is(c.Close(), ErrLeased) { // an acquire that was cancelled is still letting go
		c.awaitNoLeases()
	}
	if err := c.store.dev.DestroyStream(c.stream); err != nil {
		c.store.opts.Logger.Warn("ending a client's consumer", "error", err)
	}
}

func (c *standIn) awaitNoLeases() {
	c.store.mu.Lock()
	if len(c.leases) == 0 {
		c.store.mu.Unlock()
		return
	}
	emptied := make(chan struct{})
	c.emptied = emptied
	c.store.mu.Unlock()
	<-emptied
}
