// Package steps cuts a checkpoint into the steps of a schedule, as an engine would: one for each matrix.
package steps

import (
	"cmp"
	"errors"
	"regexp"
	"slices"

	"github.com/tierstore/tierstore/internal/checkpoint"
	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/tiered"
)

// Small names the one resident group, of the tensors that are not worth a copy of their own, such as norms.
const Small = "small tensors"

// smallShare is how many times smaller than a typical tensor those are.
const smallShare = 64

var (
	tokenTable = regexp.MustCompile(`(^|\.)(embed_tokens|embed_in|tok_embeddings|token_embd|word_embeddings|wte)\.weight$`)
	head       = regexp.MustCompile(`((^|\.)(lm_head|embed_out)|^output)\.weight$`)

	// withinLayer is the order of a transformer's matrices. Others come last.
	withinLayer = []*regexp.Regexp{
		regexp.MustCompile(`[._](q|query|qkv|wq|c_attn)[._]`),
		regexp.MustCompile(`[._](k|key|wk)[._]`),
		regexp.MustCompile(`[._](v|value|wv)[._]`),
		regexp.MustCompile(`attn|attention`),
		regexp.MustCompile(`[._](gate|w1)[._]`),
		regexp.MustCompile(`[._](up|w3|fc1|c_fc)[._]`),
	}
)

// ErrMixture is what [Of] returns for a model with routed experts.
var ErrMixture = errors.New("the model has routed experts, which each token chooses anew, and a schedule's order is fixed; " +
	"leave out --schedule, and leases fetch those that are chosen")

// Of returns a schedule's groups, in the order of a pass. Each but [Small] is one tensor, and has its name.
func Of(tensors []checkpoint.Tensor) (opts tiered.ScheduleOptions, err error) {
	sizes := make([]int64, len(tensors))
	for i := range tensors {
		sizes[i] = tensors[i].Bytes
	}
	smallest := max(size.Typical(sizes)/smallShare, 1)
	// With no head of its own, a model multiplies by all of its table.
	hasHead := slices.ContainsFunc(tensors, func(t checkpoint.Tensor) bool { return head.MatchString(t.Name) })
	small := tiered.Group{Name: Small}
	for _, g := range checkpoint.Groups(tensors) {
		if g.Expert {
			return opts, ErrMixture
		}
		slices.SortStableFunc(g.Members, func(a, b checkpoint.Member) int {
			return cmp.Compare(place(tensors[a.Tensor].Name), place(tensors[b.Tensor].Name))
		})
		for _, member := range g.Members {
			t := &tensors[member.Tensor]
			if t.Bytes < smallest || t.Name == Small {
				small.Parts = append(small.Parts, tiered.Part{Tensor: t.Name})
				continue
			}
			opts.Groups, opts.Order = append(opts.Groups, tiered.Group{Name: t.Name, Parts: []tiered.Part{{Tensor: t.Name}}}), append(opts.Order, t.Name)
			if hasHead && tokenTable.MatchString(t.Name) {
				opts.Sparse = append(opts.Sparse, t.Name)
			}
		}
	}
	if len(small.Parts) > 0 {
		opts.Groups, opts.Resident = append(opts.Groups, small), []string{Small}
	}
	return opts, nil
}

func place(name string) int {
	for i, pattern := range withinLayer {
		if pattern.MatchString(name) {
			return i
		}
	}
	return len(withinLayer)
}
