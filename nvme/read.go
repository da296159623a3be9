package nvme

import "os"

// Read fills every span with the file's exact bytes, or returns an error that
// names the file; then what the spans hold is undefined. It writes nothing
// outside them.
func (f *File) Read(spans ...Span) error {
	l := load{File: f}
	return l.run(spans)
}

func (l *load) run(spans []Span) error {
	f := l.File
	f.inUse.RLock()
	defer f.inUse.RUnlock()
	if err := f.admit(spans); err != nil {
		return f.readError(err)
	}
	f.counters.NVMeTime.Begin()
	defer f.counters.NVMeTime.End()
	f.prepared.Do(f.prepare)

	err := l.readAll(spans)
	// A change outranks whatever error it caused. It may also have caused none:
	// past the end of a truncated file, the last page reads as zeros.
	if changed := f.watch.check(f.sys, f.fd); changed != nil {
		err = changed
	}
	if err != nil {
		return f.readError(err)
	}
	f.counters.NVMeLoads.Inc()
	f.counters.NVMeMappedBytes.Add(l.mappedBytes)
	f.counters.NVMeDirectBytes.Add(l.directBytes)
	f.counters.NVMeBufferedBytes.Add(l.bufferedBytes)
	return nil
}

func (f *File) admit(spans []Span) error {
	if f.closed {
		return os.ErrClosed
	}
	if f.watch.changed() {
		return ErrChanged
	}
	for _, s := range spans {
		if err := s.Validate(f.Size()); err != nil {
			return err
		}
	}
	return nil
}

// load is one call of Read.
type load struct {
	*File
	// accept, if set, sees each stretch that is copied from the mapping, and can have the span read another way.
	accept func(data []byte, off int64) bool

	prefetched                              bool
	mappedBytes, directBytes, bufferedBytes int64
}

// readAll asks the page cache once for each cluster of spans.
func (l *load) readAll(spans []Span) error {
	for len(spans) > 0 {
		n, cluster := neighbours(spans)
		state := l.residency(cluster)
		for i, s := range spans[:n] {
			if state != cached && !l.prefetched && scattered(s) {
				l.prefetched = true
				l.prefetch(spans[i:])
			}
			if err := l.read(s, state); err != nil {
				return err
			}
		}
		spans = spans[n:]
	}
	return nil
}

// read tries the path that suits s. If that fails, pread has the last word:
// it delivers the bytes, or tells why it cannot.
func (l *load) read(s Span, state residency) error {
	if s.len() == 0 {
		return nil
	}
	if state == cached && l.mayFault && l.suitsMapping(s) && faultsAreSurvivable() && l.readMapped(s) {
		l.mappedBytes += s.len()
		return nil
	}
	tryDirect := state == cold && !scattered(s) && !l.direct.refused.Load()
	if tryDirect && l.readDirect(s.Dst, s.Off) {
		l.directBytes += s.len()
		return nil
	}
	if err := l.readBuffered(s); err != nil {
		return err
	}
	l.bufferedBytes += s.len()
	// Unless the file is changing, it is sound, and direct I/O was at fault.
	if tryDirect && l.watch.check(l.sys, l.fd) == nil {
		l.giveUpDirect()
	}
	return nil
}

// minDirect is the least that is worth a trip to the disk of its own.
const minDirect = 64 << 10

// scattered reports whether s is better gathered in the page cache than read directly.
func scattered(s Span) bool { return s.len() < minDirect || s.strided() }
