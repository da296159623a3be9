package checkpoint

import (
	"slices"
	"strings"
)

// cutStack splits "model.layers.7.mlp.weight" into "model.layers", 7 and "mlp.weight".
func cutStack(name string) (stack string, layer int, rest string, ok bool) {
	afterWord := false
	for rest = name; ; {
		at := len(name) - len(rest)
		segment, tail, more := strings.Cut(rest, ".")
		if !more {
			return "", 0, "", false
		}
		n, numeric := parseNumber(segment)
		if numeric && afterWord {
			return name[:at-1], n, tail, true
		}
		afterWord, rest = !numeric && segment != "", tail
	}
}

// parseNumber is strconv.Atoi without signs, and without an allocation on failure.
func parseNumber(s string) (n int, ok bool) {
	const maxDigits = 9
	if s == "" || len(s) > maxDigits {
		return 0, false
	}
	for i := range len(s) {
		if !isDigit(s[i]) {
			return 0, false
		}
		n = 10*n + int(s[i]-'0')
	}
	return n, true
}

// What expertOf returns in place of an expert's number.
const (
	noExpert   = -1
	allExperts = -2 // a fused tensor
)

// expertOf tells which routed expert a tensor belongs to, from the part of its
// name after the layer's number.
func expertOf(rest string) int {
	for rest != "" {
		var segment string
		segment, rest, _ = strings.Cut(rest, ".")
		switch {
		case isExpertList(segment):
			next, _, _ := strings.Cut(rest, ".")
			if n, ok := parseNumber(strings.TrimPrefix(next, "expert_")); ok {
				return n
			}
			return allExperts
		case segment == "ffn_gate" || segment == "ffn_up" || segment == "ffn_down":
			// Early GGUF mixtures have a tensor for each expert.
			next, _, _ := strings.Cut(rest, ".")
			if n, ok := parseNumber(next); ok {
				return n
			}
		case segment == "ffn_norm_exps": // one norm before all of them
			return noExpert
		case segment == "switch_mlp" || strings.HasSuffix(segment, "_exps"):
			return allExperts
		case segment == "shared_experts" || segment == "shared_expert":
			return noExpert
		}
	}
	return noExpert
}

func isExpertList(segment string) bool {
	return segment == "experts" || segment == "local_experts" || segment == "routed_experts"
}

// role is what a module does in a forward pass, in the order it is done.
type role int

const (
	roleInput role = iota
	roleUnknown
	roleStack
	roleNorm
	roleHead
)

var (
	inputSegments = []string{
		"wte", "wpe", "shared", "emb", "cls_token", "conv_in", "conv1", "conv2", "rope_freqs", "rotary_emb",
		"token_types", "ln_pre", "pre_norm", "pre_layrnorm", "pre_layernorm", "img_in", "txt_in", "time_in",
	}
	headSegments = []string{
		"output", "embed_out", "unembed", "head", "classifier", "score", "pooler", "cls", "proj_out", "conv_out", "final_layer",
	}
)

// cutModule finds the first segment of name that has a known role, and returns
// name up to there: "model.embed_tokens" of "model.embed_tokens.weight".
func cutModule(name string) (module string, r role) {
	end := -1
	for segment := range strings.SplitSeq(name, ".") {
		end += 1 + len(segment)
		switch segment = strings.ToLower(segment); {
		case slices.Contains(headSegments, segment) || strings.HasSuffix(segment, "_head"):
			return name[:end], roleHead
		case slices.Contains(inputSegments, segment) || strings.Contains(segment, "embed") || strings.Contains(segment, "embd"):
			return name[:end], roleInput
		case strings.Contains(segment, "norm") || segment == "ln" || strings.HasPrefix(segment, "ln_"):
			return name[:end], roleNorm
		}
	}
	return "", roleUnknown
}

// tower is a part of a model with its own stacks and norms, in the order they run.
type tower int

const (
	towerEncoder tower = iota
	towerBridge
	towerMain
	towerDraft
)

func towerOf(prefix string) tower {
	prefix = "." + strings.ToLower(prefix) + "."
	switch {
	case containsAny(prefix, []string{".mtp", "nextn"}):
		return towerDraft
	case containsAny(prefix, []string{"projector", "connector", "merger", ".mm.", "mid_block", "middle_block"}):
		return towerBridge
	case containsAny(prefix, []string{"vision", "visual", "audio", ".v.", ".a.", "down_blocks", "input_blocks"}):
		return towerEncoder
	case strings.Contains(prefix, ".decoder."):
		return towerMain
	case containsAny(prefix, []string{"encoder", ".enc."}):
		return towerEncoder
	}
	return towerMain
}

// wrappers are outer modules whose names tell nothing about what is inside.
var wrappers = []string{"model", "transformer", "base_model", "backbone", "module", "_orig_mod", "gpt_neox", "bert", "roberta"}

// unwrap returns the prefixes without their wrappers, each as long as that keeps it unique.
func unwrap(prefixes []string) []string {
	short, uses := slices.Clone(prefixes), make(map[string]int, len(prefixes))
	for i := range short {
		for {
			first, rest, _ := strings.Cut(short[i], ".")
			if rest == "" || !slices.Contains(wrappers, first) {
				break
			}
			short[i] = rest
		}
		uses[short[i]]++
	}
	for i := range short {
		if uses[short[i]] > 1 {
			short[i] = prefixes[i]
		}
	}
	return short
}

func lastSegment(name string) string { return name[strings.LastIndexByte(name, '.')+1:] }
