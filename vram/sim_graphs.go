package vram

import (
	"errors"
	"maps"
	"slices"
	"time"
)

// simGraph is the work of the streams that took part in a capture. A replay runs each on a stream of its own again.
type simGraph struct {
	id       Graph
	branches []*simBranch // the first is the origin's
	nodes    []simNode    // in the order of their capture
}

type simBranch struct {
	graph  *simGraph
	index  int
	stream *simStream
	work   int         // its nodes that run something, so far
	behind map[int]int // how much of each branch's work it is ordered after
}

// simNode runs something, or else marks a point or follows one.
type simNode struct {
	branch  int
	run     func(start time.Time) time.Time
	follows int // one more than the node that marked it
}

// simPoint is a mark in a capture.
type simPoint struct {
	graph  *simGraph
	node   int
	behind map[int]int
}

func (b *simBranch) add(n simNode) {
	if n.branch = b.index; n.run != nil {
		b.work++
		b.behind[b.index] = b.work
	}
	b.graph.nodes = append(b.graph.nodes, n)
}

func (g *simGraph) branch(stream *simStream) {
	stream.capture = &simBranch{graph: g, index: len(g.branches), stream: stream, behind: map[int]int{}}
	g.branches = append(g.branches, stream.capture)
}

// capturing is called with s.mu held.
func (s *sim) capturing(id StreamID) bool {
	return s.streams[id] != nil && s.streams[id].capture != nil
}

type simGraphs struct{ *sim }

func (s *sim) Graphs() Graphs { return simGraphs{s} }

func (s simGraphs) Begin(id StreamID) error {
	return s.call("Begin", func() error {
		if id == 0 || s.streams[id] == nil || s.capturing(id) {
			return errInvalid
		}
		s.lastID++
		(&simGraph{id: Graph(s.lastID)}).branch(s.streams[id])
		return nil
	})
}

func (s simGraphs) End(id StreamID) (graph Graph, err error) {
	err = s.call("End", func() error {
		if !s.capturing(id) || s.streams[id].capture.index != 0 {
			return errInvalid
		}
		origin := s.streams[id].capture
		g := origin.graph
		for _, b := range g.branches {
			b.stream.capture = nil
		}
		if slices.ContainsFunc(g.branches, func(b *simBranch) bool { return origin.behind[b.index] < b.work }) {
			return errors.New("the capture has work that was not joined")
		}
		graph, s.graphs[g.id] = g.id, g
		return nil
	})
	return graph, err
}

func (s simGraphs) Replay(graph Graph, id StreamID) error {
	return s.call("Replay", func() error {
		g := s.graphs[graph]
		if g == nil || s.streams[id] == nil || s.capturing(id) {
			return errInvalid
		}
		streams, marks := []*simStream{s.streams[id]}, make([]*simMark, len(g.nodes))
		for range g.branches[1:] {
			streams = append(streams, new(simStream))
		}
		for i, n := range g.nodes {
			if n.follows > 0 {
				n.run = marks[n.follows-1].await
			} else if n.run == nil {
				marks[i] = newMark()
				n.run = marks[i].fire
			}
			s.enqueue(streams[n.branch], n.run)
		}
		return nil
	})
}

func (s simGraphs) Destroy(graph Graph) error {
	return s.free("DestroyGraph", func() error {
		if s.graphs[graph] == nil {
			return errInvalid
		}
		delete(s.graphs, graph)
		return nil
	})
}

func (s simGraphs) Capture(id StreamID) (capture uint64, err error) {
	err = s.call("Capture", func() error {
		if s.capturing(id) {
			capture = uint64(s.streams[id].capture.graph.id)
		}
		return nil
	})
	return capture, err
}

func (s simGraphs) Mark(e Event, id StreamID) error {
	return s.withEvent("Mark", e, func(*simMark) error {
		if !s.capturing(id) {
			return s.record(e, id)
		}
		b := s.streams[id].capture
		s.captured[e] = simPoint{b.graph, len(b.graph.nodes), maps.Clone(b.behind)}
		b.add(simNode{})
		return nil
	})
}

func (s simGraphs) Follow(id StreamID, e Event) error {
	return s.withEvent("Follow", e, func(m *simMark) error {
		point, inGraph := s.captured[e]
		if !inGraph && !s.capturing(id) {
			return s.push(id, m.await)
		}
		if !inGraph || s.streams[id] == nil || point.graph.branches[0].stream.capture != point.graph.branches[0] {
			return errors.New("the event lies outside the capture")
		}
		if !s.capturing(id) {
			point.graph.branch(s.streams[id])
		}
		b := s.streams[id].capture
		if b.graph != point.graph {
			return errors.New("the event lies in another capture")
		}
		for branch, work := range point.behind {
			b.behind[branch] = max(b.behind[branch], work)
		}
		b.add(simNode{follows: point.node + 1})
		return nil
	})
}

func (s simGraphs) Drain() error {
	var marks []*simMark
	if err := s.call("Drain", func() error {
		for stream := range s.busy {
			m := newMark()
			marks = append(marks, m)
			s.enqueue(stream, m.fire)
		}
		return nil
	}); err != nil {
		return err
	}
	for _, m := range marks {
		<-m.fired
	}
	return s.health.Lost()
}
