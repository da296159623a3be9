package layout

import "github.com/tierstore/tierstore/internal/checkpoint"

// Derive returns the groups that the tensors' names imply.
func Derive(tensors []checkpoint.Tensor) ([]Group, error) {
	derived := checkpoint.Groups(tensors)
	groups := make([]Group, len(derived))
	for i, d := range derived {
		items := make([]Item, len(d.Members))
		for j, member := range d.Members {
			t := &tensors[member.Tensor]
			items[j] = Item{Name: t.Name, Tensor: member.Tensor, Shape: t.Shape, Region: t.Whole()}
			if member.Sliced {
				var err error
				if items[j].Region, items[j].Shape, err = t.Slice(0, member.Index, member.Index+1); err != nil {
					return nil, err
				}
			}
		}
		groups[i] = Group{Name: d.Name, Expert: d.Expert, Items: items}
	}
	return groups, nil
}
