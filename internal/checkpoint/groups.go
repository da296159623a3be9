package checkpoint

import (
	"cmp"
	"slices"
	"strconv"
)

// Group is what is acquired together: a layer, one expert, the embeddings.
type Group struct {
	Name    string
	Expert  bool // a routed expert, which a forward pass may skip
	Members []Member
}

// Member is a tensor of a group, or one expert's part of a fused tensor.
type Member struct {
	Tensor int // index in the tensors given to Groups
	Sliced bool
	Index  int64 // if Sliced, the member is [Index, Index+1) along dimension 0
}

// section is groups that stay together in the order of a pass: a stack, a
// module outside the stacks, or the tensors of no known pattern.
type section struct {
	prefix string
	role   role
	tower  tower
	groups []Group
}

// Groups derives groups from the names of tensors. Every byte is in exactly one,
// their names are unique, and they come in the likely order of a forward pass.
func Groups(tensors []Tensor) []Group {
	stacks, rest := findStacks(tensors)
	sections := stackSections(tensors, stacks)
	modules, rest := moduleSections(tensors, rest)
	sections = append(sections, modules...)
	sections = append(sections, section{role: roleUnknown, groups: runs(tensors, rest)})

	// Stacks come first here, so that in a clash it is not they that are renamed.
	count := makeNamesUnique(sections)
	slices.SortFunc(sections, compareSections)
	groups := make([]Group, 0, count)
	for _, s := range sections {
		groups = append(groups, s.groups...)
	}
	return groups
}

// compareSections puts inputs first and heads last. Between them, each tower
// runs its stacks and then its norms.
func compareSections(a, b section) int {
	phase := func(s section) role {
		if s.role == roleNorm {
			return roleStack
		}
		return s.role
	}
	if c := cmp.Or(cmp.Compare(phase(a), phase(b)), cmp.Compare(a.tower, b.tower), cmp.Compare(a.role, b.role)); c != 0 {
		return c
	}
	return compareNatural(a.prefix, b.prefix)
}

// makeNamesUnique adds "#2", "#3" and so on to names already taken, and returns
// the number of groups.
func makeNamesUnique(sections []section) (count int) {
	for _, s := range sections {
		count += len(s.groups)
	}
	uses := make(map[string]int, count)
	for _, s := range sections {
		for i := range s.groups {
			base := cmp.Or(s.groups[i].Name, "unnamed")
			name := base
			for uses[name] > 0 {
				uses[base]++
				name = base + "#" + strconv.Itoa(uses[base])
			}
			s.groups[i].Name, uses[name] = name, 1
		}
	}
	return count
}
