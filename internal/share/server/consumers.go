package server

import (
	"fmt"

	"github.com/tierstore/tierstore/internal/engine"
	"github.com/tierstore/tierstore/internal/errs"
)

// maxConsumers bounds the streams that one client can make the server create.
const maxConsumers = 1024

// standIn acquires for one of a client's consumers. held and ended are guarded by borrower.mu.
type standIn struct {
	*engine.Consumer
	held  int // leases that the client has been told of
	ended bool
}

func (b *borrower) consumer(id int) (*engine.Consumer, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	switch c := b.consumers[id]; {
	case b.ended || c != nil && c.ended:
		return nil, errs.ErrConsumerClosed
	case c != nil:
		return c.Consumer, nil
	case len(b.consumers) >= maxConsumers:
		return nil, fmt.Errorf("%w: a client may have %d consumers; close some", errs.ErrArgument, maxConsumers)
	}
	c, err := b.account.NewConsumer(id)
	if err == nil {
		b.consumers[id] = &standIn{Consumer: c}
	}
	return c, err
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
		b.server.borrowers.running.Go(func() {
			if err := c.CloseWhenIdle(); err != nil {
				b.server.Logger.Warn("ending a client's consumer", "error", err)
			}
		})
	}
}
