package checkpoint

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/tierstore/tierstore/internal/checkpoint/jsonscan"
	"github.com/tierstore/tierstore/internal/text"
)

// index is a model.safetensors.index.json: which shard holds each tensor.
type index struct {
	path    string
	shards  []string          // relative to the index's folder, in natural order
	shardOf map[string]string // by tensor name
}

func readIndex(dir directory, name string) (*index, error) {
	path := dir.path(name)
	data, err := readFile(dir, name, maxIndexBytes)
	if err != nil {
		return nil, err
	}
	ix, err := parseIndex(data)
	if err != nil {
		return nil, inFile(path, err)
	}
	ix.path = path
	return ix, nil
}

func parseIndex(data []byte) (*index, error) {
	data = text.Decode(data)
	if err := recognise(data[:min(len(data), sniffBytes)]); err != nil {
		return nil, err
	}
	ix := new(index)
	s := jsonscan.New(frozen(data))
	err := s.Object(func(key string) error {
		switch {
		case key != "weight_map":
			return s.Skip()
		case ix.shardOf != nil:
			return errors.New(`duplicate "weight_map"`)
		}
		const typicalEntry = 32
		ix.shardOf = make(map[string]string, min(bytes.Count(data, []byte(":")), len(data)/typicalEntry, maxTensors))
		return ix.scanWeightMap(s)
	})
	if err == nil {
		err = s.End()
	}
	switch {
	case err != nil:
		return nil, corrupt("invalid index: line %d: %v", s.Line(), err)
	case ix.shardOf == nil:
		return nil, refuse(giveWeights, `the file is JSON without a "weight_map", so neither an index nor weights`)
	case len(ix.shardOf) == 0:
		return nil, corrupt(`the index's "weight_map" is empty`)
	}
	return ix, nil
}

func (ix *index) scanWeightMap(s *jsonscan.Scanner) error {
	cleaned := make(map[string]string) // shard names, by their spelling in the index
	err := s.Object(func(tensor string) error {
		spelling, err := s.Text()
		if err != nil {
			return err
		}
		if longest := max(len(tensor), len(spelling)); longest > maxNameBytes {
			return nameTooLong(uint64(longest))
		}
		shard, known := cleaned[spelling]
		if !known {
			if !staysInFolder(spelling) {
				return fmt.Errorf("shard name %q leads outside the model's folder", spelling)
			}
			shard = filepath.Clean(spelling)
			cleaned[spelling] = shard
		}
		before := len(ix.shardOf)
		switch ix.shardOf[tensor] = shard; {
		case len(ix.shardOf) == before:
			return fmt.Errorf("duplicate tensor name %q", tensor)
		case len(ix.shardOf) > maxTensors:
			return fmt.Errorf("more tensors than the limit of %d", maxTensors)
		case len(cleaned) > maxShards:
			return fmt.Errorf("more shards than the limit of %d", maxShards)
		}
		return nil
	})
	ix.shards = slices.Compact(slices.SortedFunc(maps.Values(cleaned), compareNatural))
	return err
}

// staysInFolder judges a name by its spelling alone, also as Windows would read it.
func staysInFolder(name string) bool {
	return filepath.IsLocal(name) && filepath.IsLocal(strings.ReplaceAll(name, `\`, "/")) && !strings.Contains(name, "\x00")
}

// checkLinks refuses a shard that links lead out of the index's folder. Two
// kinds of link may leave it: those of the Hugging Face cache, and those that
// go where the index's own link goes, as in a folder made with `ln -s model/* .`.
func (ix *index) checkLinks() error {
	dir := filepath.Dir(ix.path)
	realDir, err := realPath(dir)
	if err != nil {
		return err
	}
	realIndex, err := realPath(ix.path)
	if err != nil {
		return err
	}
	for _, shard := range ix.shards {
		path := filepath.Join(dir, shard)
		target, err := realPath(path)
		if err != nil {
			return err
		}
		if !within(realDir, target) && !within(filepath.Dir(realIndex), target) && !linksToHubBlob(path) {
			return inFile(ix.path, refuse("move, copy or hard-link the shard into the folder",
				"shard %s is a link that leads outside the model's folder, to %s", shard, target))
		}
	}
	return nil
}
