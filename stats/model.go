package stats

// Model holds one model's figures, which Prometheus serves under its name.
type Model struct {
	Resident Gauge // bytes in the top tier

	store *Counters
	hits  [numTiers]Counter
}

// Model returns the figures of the named model, starting them if need be. It
// takes a lock: keep the result.
func (c *Counters) Model(name string) *Model {
	c.mu.Lock()
	defer c.mu.Unlock()
	m := c.models[name]
	if m == nil {
		m = &Model{store: c}
		for t := range numTiers {
			m.hits[t].saturated = c.reporter(name + "/" + t.String() + "_hits")
		}
		c.models[name] = m
	}
	return m
}

// DropModel forgets a model's figures. Its hits stay in the store's totals.
func (c *Counters) DropModel(name string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.models, name)
}

// Hit counts n acquired groups, for the model and for the store, under the
// slowest tier that they waited for. It takes no lock, and ignores an unknown tier.
func (m *Model) Hit(t Tier, n int64) {
	if t.valid() {
		m.hits[t].Add(n)
		m.store.hits[t].Add(n)
	}
}
