package pins

import (
	"os/exec"
	"slices"
	"strings"
	"testing"
)

// core has each package of the core, and those among them that it may import. docs/design.md lists them from the top down.
var core = map[string]string{
	"tiered":                "internal/schedule internal/table internal/kernel internal/roster internal/backend internal/catalog internal/engine internal/host internal/pipeline internal/share internal/share/server internal/share/client internal/control vram",
	"internal/share/server": "internal/roster internal/backend internal/catalog internal/engine internal/pipeline internal/share internal/control internal/control/wire vram",
	"internal/share/client": "internal/backend internal/catalog internal/share internal/control internal/control/wire vram",
	"internal/share":        "internal/control vram",
	"internal/roster":       "internal/backend internal/catalog vram",
	"internal/schedule":     "internal/backend internal/engine internal/host internal/kernel prefetch ramcache vram",
	"internal/table":        "internal/backend internal/engine internal/host internal/kernel prefetch ramcache vram",
	"internal/engine":       "internal/backend internal/catalog internal/host internal/pipeline prefetch vram",
	"internal/host":         "internal/catalog internal/pipeline internal/kernel prefetch ramcache vram",
	"internal/backend":      "internal/catalog vram",
	"internal/catalog":      "",
	"internal/layout":       "",
	"internal/pipeline":     "ramcache vram",
	"internal/kernel":       "prefetch vram",
	"internal/control/wire": "internal/control vram",
	"internal/control":      "",
	"prefetch":              "",
	"ramcache":              "",
	"vram":                  "",
}

func TestImportsPointOneWay(t *testing.T) {
	for name, allowed := range core {
		out, err := exec.CommandContext(t.Context(), "go", "list", "-f", `{{join .Imports " "}}`, modulePrefix+name).Output()
		must(t, err)
		for imported := range strings.FieldsSeq(string(out)) {
			imported = strings.TrimPrefix(imported, modulePrefix)
			if _, ofCore := core[imported]; ofCore && imported != "internal/layout" && !slices.Contains(strings.Fields(allowed), imported) {
				t.Errorf("%s imports %s", name, imported)
			}
		}
	}
}
