package prefetch

// Levels is how many priorities an eviction may have to look through.
func (p *Policy) Levels() int { return len(p.levels) }
