package checkpoint

import (
	"cmp"
	"maps"
	"slices"
	"strconv"
)

// Fused tensors are left whole past these limits, since a few bytes of header
// could otherwise ask for any number of groups.
const (
	maxExperts      = 1 << 12 // in one layer
	maxExpertSlices = 1 << 20 // in one model
	maxFusedName    = 256     // of the layer, since each expert's name repeats it
)

// stack is the tensors named PREFIX.N.*, for one prefix.
type stack struct {
	prefix string
	layers map[int][]layerTensor
}

type layerTensor struct {
	tensor int
	expert int // a number, noExpert or allExperts
}

// findStacks also returns the tensors that are in none.
func findStacks(tensors []Tensor) (stacks []stack, rest []int) {
	position := make(map[string]int)
	rest = make([]int, 0, len(tensors))
	for i, t := range tensors {
		prefix, layer, tail, ok := cutStack(t.Name)
		if !ok {
			rest = append(rest, i)
			continue
		}
		at, ok := position[prefix]
		if !ok {
			at, position[prefix] = len(stacks), len(stacks)
			stacks = append(stacks, stack{prefix, make(map[int][]layerTensor)})
		}
		layers := stacks[at].layers
		layers[layer] = append(layers[layer], layerTensor{i, expertOf(tail)})
	}
	return stacks, rest
}

func stackSections(tensors []Tensor, stacks []stack) []section {
	prefixes := make([]string, len(stacks))
	for i, s := range stacks {
		prefixes[i] = s.prefix
	}
	names := unwrap(prefixes)
	if len(stacks) == 1 {
		names[0] = lastSegment(names[0])
	}
	splitter := layerSplitter{tensors: tensors, slicesLeft: maxExpertSlices}
	sections := make([]section, len(stacks))
	for i, s := range stacks {
		groups := make([]Group, 0, len(s.layers))
		for _, n := range slices.Sorted(maps.Keys(s.layers)) {
			layer := Group{Name: names[i] + "." + strconv.Itoa(n), Expert: isExpertList(lastSegment(s.prefix))}
			groups = splitter.appendGroups(groups, layer, s.layers[n])
		}
		// A stack may be no more than the steps of an embedding or a head.
		_, r := cutModule(s.prefix)
		if r == roleUnknown {
			r = roleStack
		}
		sections[i] = section{s.prefix, r, towerOf(s.prefix), groups}
	}
	return sections
}

// layerSplitter separates the experts of each layer from the rest of it.
type layerSplitter struct {
	tensors    []Tensor
	slicesLeft int64
	routed     []routedMember // scratch
}

type routedMember struct {
	expert int
	Member
}

// appendGroups appends the layer's own group, unless it is empty, and then its experts.
func (s *layerSplitter) appendGroups(groups []Group, layer Group, tensors []layerTensor) []Group {
	var experts int64
	if len(layer.Name) <= maxFusedName {
		experts = s.fusedExperts(tensors)
	}
	s.routed = s.routed[:0]
	for _, t := range tensors {
		switch {
		case t.expert >= 0:
			s.routed = append(s.routed, routedMember{t.expert, Member{Tensor: t.tensor}})
		case experts > 0 && s.isFused(t):
			for e := range experts {
				s.routed = append(s.routed, routedMember{int(e), Member{Tensor: t.tensor, Sliced: true, Index: e}})
			}
		default:
			layer.Members = append(layer.Members, Member{Tensor: t.tensor})
		}
	}
	if len(layer.Members) > 0 {
		groups = append(groups, layer)
	}
	slices.SortFunc(s.routed, func(a, b routedMember) int {
		return cmp.Or(cmp.Compare(a.expert, b.expert), cmp.Compare(a.Tensor, b.Tensor))
	})
	members, start := make([]Member, len(s.routed)), 0
	for i, m := range s.routed {
		members[i] = m.Member
		if end := i + 1; end == len(s.routed) || s.routed[end].expert != m.expert {
			name := layer.Name + ".experts." + strconv.Itoa(m.expert)
			groups = append(groups, Group{Name: name, Expert: true, Members: members[start:end:end]})
			start = end
		}
	}
	return groups
}

// isFused leaves out scalars: a scale that all experts share stays in the layer.
func (s *layerSplitter) isFused(t layerTensor) bool {
	return t.expert == allExperts && len(s.tensors[t.tensor].Shape) > 0
}

// fusedExperts returns into how many experts a layer's fused tensors are cut, or 0.
func (s *layerSplitter) fusedExperts(layer []layerTensor) int64 {
	var experts, cuts, bytes int64
	stacked := false
	for _, member := range layer {
		if !s.isFused(member) {
			continue
		}
		t := s.tensors[member.tensor]
		experts = cmp.Or(experts, t.Shape[0])
		if _, _, err := t.Slice(0, 0, 1); err != nil || t.Shape[0] != experts || experts > maxExperts {
			return 0
		}
		cuts, bytes = cuts+experts, bytes+t.Bytes
		// Matrices laid end to end in two dimensions do not show how many they are.
		stacked = stacked || len(t.Shape) >= 3
	}
	if !stacked || cuts > min(s.slicesLeft, bytes) {
		return 0
	}
	s.slicesLeft -= cuts
	return experts
}
