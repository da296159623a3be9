package checkpoint

import (
	"cmp"
	"maps"
	"regexp"
	"slices"
	"strings"
)

// The names under which the two libraries save a model.
const diffusersStem, transformersStem = "diffusion_pytorch_model", "model"

var shardNumbers = regexp.MustCompile(`-[0-9]+-of-[0-9]+`)

// variantOf takes apart the name of a component's weight file or index. Where the variant
// stands in it has changed between releases of diffusers. That of plain weights is "".
func variantOf(name string) (stem, variant string, ok bool) {
	words := strings.Split(shardNumbers.ReplaceAllString(name, ""), ".")
	stem = words[0]
	ok = (stem == diffusersStem || stem == transformersStem) && slices.Contains(words, "safetensors")
	words = slices.DeleteFunc(words[1:], func(word string) bool { return word == "safetensors" || word == "index" || word == "json" })
	return stem, strings.Join(words, "."), ok
}

// saves sorts the weights in a component's folder by variant.
func (f *folder) saves() map[string][]*candidate {
	saves := make(map[string][]*candidate)
	for _, c := range f.candidates(isWeightName) {
		if _, variant, ok := variantOf(c.name); ok {
			saves[variant] = append(saves[variant], c)
		}
	}
	// The download of one variant may bring the index of another.
	whole := maps.Clone(saves)
	maps.DeleteFunc(whole, func(_ string, cs []*candidate) bool { return len(cs) == 1 && cs[0].orphaned(f.dir) })
	if len(whole) == 0 {
		return saves // opening them names the missing shards
	}
	return whole
}

// weights returns the save of a variant that the member's library would load.
func (m *member) weights(variant string) *candidate {
	own := transformersStem
	if m.library == "diffusers" {
		own = diffusersStem
	}
	cs := prefer(m.saves[variant], func(c *candidate) bool {
		stem, _, _ := variantOf(c.name)
		return stem == own
	})
	cs = prefer(cs, func(c *candidate) bool { return !c.orphaned(m.folder.dir) })
	if own == transformersStem { // diffusers looks for an index first
		cs = prefer(cs, func(c *candidate) bool { return c.kind == singleFile })
	}
	return prefer(cs, func(c *candidate) bool { return c.kind == indexFile })[0]
}

// variantsOf returns those that any of the models has, but for the plain one.
func variantsOf(models []*member) (variants []string) {
	for _, m := range models {
		variants = slices.AppendSeq(variants, maps.Keys(m.saves))
	}
	slices.Sort(variants)
	return slices.DeleteFunc(slices.Compact(variants), func(variant string) bool { return variant == "" })
}

// settleVariant returns the one that was asked for or else, where plain weights are lacking, the only one that serves.
func settleVariant(models []*member, asked string) (string, error) {
	fails := func(variant string) bool {
		return slices.ContainsFunc(models, func(m *member) bool { return m.saves[variant] == nil && m.saves[""] == nil })
	}
	all := variantsOf(models)
	serving := slices.DeleteFunc(slices.Clone(all), fails)
	switch {
	case asked == "" && !fails(""), slices.Contains(serving, asked):
		return asked, nil
	case asked == "" && len(serving) == 1:
		return serving[0], nil
	case len(all) == 0:
		return "", refuse("leave out --variant", "the pipeline has no variant %s, only plain weights", asked)
	}

	remedy := "give --variant with one of: " + list(serving)
	if len(serving) == 0 {
		remedy = "download one variant of them all, or give the path of one component's weights"
	}
	cause := "some components have no plain weights"
	if asked != "" {
		cause = "the variant " + asked + " is lacking"
	}
	have := make([]string, len(models))
	for i, m := range models {
		have[i] = m.describeSaves()
	}
	return "", refuse(remedy, "%s: %s", cause, list(have))
}

// describeSaves returns such as "unet has plain and fp16".
func (m *member) describeSaves() string {
	variants := slices.Sorted(maps.Keys(m.saves))
	variants[0] = cmp.Or(variants[0], "plain")
	return m.name + " has " + strings.Join(variants, " and ")
}
