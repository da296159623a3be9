package checkpoint

import (
	"slices"
	"strings"
)

const (
	// A run of tensors of no known pattern is at most this part of the model, and this large.
	runsPerModel = 16
	maxRunBytes  = 256 << 20

	// More modules than this, or more tensors in one, means that words such as
	// "norm" matched the layers of a model whose pattern is not known.
	maxModules       = 64
	maxModuleTensors = 64
)

// moduleSections makes a group of each embedding, norm and head among the loose
// tensors, and returns the others.
func moduleSections(tensors []Tensor, loose []int) (sections []section, rest []int) {
	var prefixes []string
	members := make(map[string][]int)
	rest = make([]int, 0, len(loose))
	for _, i := range loose {
		module, r := cutModule(tensors[i].Name)
		if r == roleUnknown {
			rest = append(rest, i)
			continue
		}
		if members[module] == nil {
			if prefixes = append(prefixes, module); len(prefixes) > maxModules {
				return nil, loose
			}
		}
		members[module] = append(members[module], i)
	}
	for i, name := range unwrap(prefixes) {
		module := prefixes[i]
		if len(members[module]) > maxModuleTensors {
			rest = append(rest, members[module]...)
			continue
		}
		_, r := cutModule(module)
		sections = append(sections, section{module, r, towerOf(module), []Group{wholeTensors(name, members[module])}})
	}
	return sections, rest
}

// runs cuts the loose tensors, in natural order, into groups of a bounded size.
func runs(tensors []Tensor, loose []int) (groups []Group) {
	var total int64
	for _, t := range tensors {
		total += t.Bytes
	}
	limit := min(total/runsPerModel, maxRunBytes)
	slices.SortFunc(loose, func(a, b int) int { return compareNatural(tensors[a].Name, tensors[b].Name) })
	for len(loose) > 0 {
		n, bytes := 1, tensors[loose[0]].Bytes
		for ; n < len(loose) && bytes+tensors[loose[n]].Bytes <= limit; n++ {
			bytes += tensors[loose[n]].Bytes
		}
		groups = append(groups, wholeTensors(runName(tensors[loose[0]].Name, tensors[loose[n-1]].Name), loose[:n]))
		loose = loose[n:]
	}
	return groups
}

// runName names a run by its ends, or by its module if it is one bias and weight.
func runName(first, last string) string {
	if first == last {
		return first
	}
	if module, ok := strings.CutSuffix(first, ".bias"); ok && last == module+".weight" {
		return module
	}
	return first + ".." + last
}

// wholeTensors sorts tensors into file order, and makes a group of them.
func wholeTensors(name string, tensors []int) Group {
	slices.Sort(tensors)
	members := make([]Member, len(tensors))
	for i, t := range tensors {
		members[i].Tensor = t
	}
	return Group{Name: name, Members: members}
}
