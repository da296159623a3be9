package kernel

import (
	"context"
	"crypto/sha256"
	"fmt"

	"github.com/tierstore/tierstore/internal/nvrtc"
)

// compiler is what kernels need of an [nvrtc.Library].
type compiler interface {
	Version() string
	CUBIN(p nvrtc.Program, arch int) ([]byte, error)
}

// toolchain makes code for one device, and keeps it in a folder.
type toolchain struct {
	compiler
	arch   int
	folder folder
}

func (t toolchain) key(p nvrtc.Program) string {
	return fmt.Sprintf("%s/sm_%d/nvrtc-%s/%s", p.Name, t.arch, t.Version(), p.Digest())
}

// compiled returns p's kernel from memory, from the folder, or else from the compiler.
func (c *cache) compiled(ctx context.Context, t toolchain, p nvrtc.Program) (handle, error) {
	key := t.key(p)
	use := func(code []byte) (module, error) { return load(c.device, p.Name, code) }
	return c.get(ctx, key, p.Name, func(ctx context.Context) (module, error) {
		return t.folder.obtain(ctx, key, use, func() ([]byte, error) {
			c.account.Misses.Inc()
			return t.CUBIN(p, t.arch)
		})
	})
}

// embedded returns a kernel of PTX, which the driver compiles and caches itself.
func (c *cache) embedded(ctx context.Context, name string, ptx []byte) (handle, error) {
	return c.get(ctx, fmt.Sprintf("%s/ptx/%x", name, sha256.Sum256(ptx)), name, func(context.Context) (module, error) {
		return load(c.device, name, ptx)
	})
}
