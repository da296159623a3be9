package checkpoint

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/tierstore/tierstore/internal/text"
)

// pipelineIndex names a pipeline's components, each of which has a subfolder.
const pipelineIndex = "model_index.json"

// Pipeline is a folder in the layout of diffusers. Each component with weights is a model by itself.
type Pipeline struct {
	Name       string
	Components []Component // in the likely order of their use
	// Accessories are the files beside the weights that it takes to build it, such
	// as configs and tokenizers. They are relative to its folder.
	Accessories []string
	Warnings    []string
}

// Component is one of a pipeline's models.
type Component struct {
	Name    string `json:"name"`
	Path    string `json:"path"` // of its weight file or index
	Variant string `json:"variant,omitempty"`
}

// FindPipeline returns the pipeline at path, a folder or its model_index.json, or
// nil if path is anything else. It reads no header. A component that lacks the
// variant gives its plain weights, as in diffusers.
func FindPipeline(path, variant string) (*Pipeline, error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, printable{hintAtHub(path, err)}
	}
	if parent, name := filepath.Split(path); !info.IsDir() {
		if name != pipelineIndex {
			return nil, nil
		}
		path = parent
	}
	dir, err := cleanDir(path)
	if err == nil && isHubRepo(dir) {
		dir, err = hubSnapshot(dir)
	}
	if err != nil {
		return nil, printable{err}
	}
	return findPipeline(localDir(dir), variant)
}

// FindListedPipeline is [FindPipeline] for a listing. It calls open as [OpenListed] does.
func FindListedPipeline(l Listing, variant string, open func(name string) (Source, error)) (*Pipeline, error) {
	t := newListedTree(l, open)
	p, err := findPipeline(listedDir{t, path.Clean(l.Path)}, variant)
	if t.failure != nil {
		return nil, printable{t.failure}
	}
	return p, err
}

// MayBePipeline reports false of a path that by its name is one model's file.
func MayBePipeline(path string) bool { return !isWeightName(path) && !isIndexName(filepath.Base(path)) }

// PipelineFolder drops model_index.json from the end of a URL.
func PipelineFolder(url string) string { return strings.TrimSuffix(url, "/"+pipelineIndex) }

func findPipeline(dir directory, variant string) (p *Pipeline, err error) {
	top, err := dir.read()
	if err == nil && slices.Contains(top.files, pipelineIndex) {
		p, err = top.pipeline(variant)
	}
	if err != nil {
		return nil, printable{err}
	}
	return p, nil
}

func (f *folder) pipeline(variant string) (*Pipeline, error) {
	members, err := readMembers(f.dir)
	if err != nil {
		return nil, err
	}
	p := &Pipeline{Name: text.Safe(f.dir.modelName()), Accessories: []string{pipelineIndex}}
	var models []*member
	var lacking error
	for _, m := range members {
		if !slices.Contains(f.subfolders, m.name) {
			p.warn(f.dir, "leaving out %s, which %s lists, since its folder is missing", m.name, pipelineIndex)
			continue
		}
		if m.folder, err = f.dir.sub(m.name).read(); err != nil {
			return nil, err
		}
		if m.saves = m.folder.saves(); len(m.saves) > 0 {
			models = append(models, m)
		} else {
			lacking = cmp.Or(lacking, m.checkWeightless())
		}
		p.Accessories = append(p.Accessories, m.accessories()...)
	}

	beside := namesOf(f.candidates(isWeightName))
	switch {
	case len(models) == 0 && len(beside) > 0: // a single-file checkpoint, with the configs that it is built by
		return nil, nil
	case lacking != nil:
		return nil, lacking
	case len(models) == 0:
		return nil, inFile(f.dir.String(), refuse("finish the download", "no component of the pipeline has weights"))
	case len(beside) > 0:
		p.warn(f.dir, "ignoring what is no component of the pipeline: %s", list(beside))
	}
	return p, p.choose(f.dir, models, variant)
}

// choose fills in the components.
func (p *Pipeline) choose(dir directory, models []*member, asked string) error {
	variant, err := settleVariant(models, asked)
	if err != nil {
		return inFile(dir.String(), err)
	}
	if others := variantsOf(models); variant == "" && len(others) > 0 {
		p.warn(dir, "using the plain weights; for others, give --variant with one of: %s", list(others))
	}
	for _, m := range models {
		c := Component{Name: m.name, Variant: variant}
		if m.saves[variant] == nil {
			c.Variant = ""
			p.warn(dir, "using the plain weights of %s, which has no variant %s", m.name, variant)
		}
		c.Path = m.folder.dir.path(m.weights(c.Variant).name)
		p.Components = append(p.Components, c)
	}
	return nil
}

func (p *Pipeline) warn(dir directory, format string, args ...any) {
	p.Warnings = append(p.Warnings, text.Safe(dir.String()+": "+fmt.Sprintf(format, args...)))
}

// member is what a pipeline's index lists: a model, a tokenizer, a scheduler.
type member struct {
	name, library, class string

	folder *folder
	saves  map[string][]*candidate // by variant
}

// readMembers leaves out the index's settings, and the components that it sets to null.
func readMembers(dir directory) (members []*member, err error) {
	data, err := readFile(dir, pipelineIndex, maxPipelineIndexBytes)
	if err != nil {
		return nil, err
	}
	var entries map[string]json.RawMessage
	if err := json.Unmarshal(text.Decode(data), &entries); err != nil {
		return nil, inFile(dir.path(pipelineIndex), corrupt("it is not a JSON object: %v", err))
	}
	for name, entry := range entries {
		var kind []string
		if !strings.HasPrefix(name, "_") && json.Unmarshal(entry, &kind) == nil && len(kind) == 2 && kind[1] != "" {
			members = append(members, &member{name: name, library: kind[0], class: kind[1]})
		}
	}
	slices.SortFunc(members, func(a, b *member) int {
		return cmp.Or(cmp.Compare(a.stage(), b.stage()), compareNatural(a.name, b.name))
	})
	return members, nil
}

// stage orders encoders, then denoisers, then what finishes their result.
func (m *member) stage() int {
	switch {
	case containsAny(m.name, []string{"vae", "movq", "vocoder", "safety_checker"}):
		return 2
	case strings.Contains(m.name, "encoder"):
		return 0
	}
	return 1
}

var weightlessClass = regexp.MustCompile(`Tokenizer|Scheduler|Processor|FeatureExtractor`)

// checkWeightless refuses a model whose weights were not found.
func (m *member) checkWeightless() error {
	f := m.folder
	if others := namesOf(f.candidates(isWeightName)); len(others) > 0 {
		return inFile(f.dir.String(), refuse("rename the weights, or give their own path",
			"no file is named like diffusion_pytorch_model.safetensors or model.safetensors: %s", list(others)))
	}
	isModel := slices.Contains(f.files, "config.json") || len(withExt(f.files, slices.Concat(pickleExts, unfinishedExts))) > 0
	if isModel && !weightlessClass.MatchString(m.class) {
		return f.noModel()
	}
	return nil
}

// accessories of a model are its configs and code. Of any other member, they are all but weights.
func (m *member) accessories() (names []string) {
	for _, name := range m.folder.files {
		needed := hasExt(name, []string{".json", ".py"})
		if len(m.saves) == 0 {
			needed = !hasExt(name, slices.Concat(pickleExts, foreignExts, unfinishedExts))
		}
		if needed && !strings.Contains(name, ".index.") {
			names = append(names, m.name+"/"+name)
		}
	}
	return names
}
