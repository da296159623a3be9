package tiered

import (
	"context"

	"github.com/tierstore/tierstore/internal/backend"
	"github.com/tierstore/tierstore/internal/roster"
)

// LoadOptions shape a model. The zero value works.
type LoadOptions struct {
	// Name is the model's in errors, metrics and traces. The default comes from
	// the path or key, with a number added if the store has a model of that name.
	Name string
	// Groups, in the order of a pass, replace those derived from tensor names.
	// A tensor may be in several, or in none.
	Groups []Group
	// Priority is as for [Model.SetPriority].
	Priority int
	// With has keys of published weights, whose tensors join the checkpoint's.
	// A name may occur only once. A missing key is an error as for [Store.Find].
	With []string
	// Alone loads only the file at the path, even if it is a shard or holds no tensor.
	Alone bool
	// ForClients hands the model over to the clients of the socket. The store unloads
	// it when its files have been replaced and no client has it, and frees its
	// memory when clients use the same files in other groups.
	ForClients bool
}

// Load reads and validates a checkpoint's headers; weights move when they are
// acquired. The path is a safetensors or GGUF file, any part of a split one, an
// index, a folder, or a repository's folder in the Hugging Face cache. It may also
// be hf://org/name[@revision][/file] or, if package s3 is imported, s3://bucket/prefix.
func (s *Store) Load(ctx context.Context, path string) (*Model, error) {
	return s.LoadWith(ctx, path, LoadOptions{})
}

// LoadWith is Load with options.
func (s *Store) LoadWith(ctx context.Context, path string, opts LoadOptions) (*Model, error) {
	m, err := s.roster.Load(ctx, path, s.request(opts))
	return s.loaded(m, opts, err)
}

// Find loads the weights that this or an earlier process published under a key.
// An [ErrNotFound] means that they are absent, were evicted or were found
// damaged, and must be made again.
func (s *Store) Find(ctx context.Context, key string, opts LoadOptions) (*Model, error) {
	m, err := s.roster.Find(ctx, key, s.request(opts))
	return s.loaded(m, opts, err)
}

func (s *Store) request(opts LoadOptions) roster.Request {
	return roster.Request{
		Request: backend.Request{Name: opts.Name, Priority: opts.Priority},
		On:      s.on, Groups: convert(opts.Groups, Group.internal), With: opts.With, Alone: opts.Alone,
		Own: s.server != nil && !opts.ForClients,
	}
}

func (s *Store) loaded(m *roster.Model, opts LoadOptions, err error) (*Model, error) {
	if err != nil {
		return nil, err
	}
	if opts.ForClients && s.server != nil {
		s.server.HandOver(m)
	}
	return &Model{s.core, m}, nil
}
