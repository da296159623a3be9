package pins

import (
	"os"
	"regexp"
	"strings"
	"testing"
)

var (
	cNoise       = regexp.MustCompile(`(?ms)//.*?$|/\*.*?\*/|^#ifdef __cplusplus.*?^#endif|^#.*?$`)
	cMacro       = regexp.MustCompile(`(?m)^#define (\w+)`)
	cDeclaration = regexp.MustCompile(`[^;{]+(\{[^}]*\}[^;]*)?;`)
	cEnum        = regexp.MustCompile(`^typedef enum \{(.*)\} (\w+);$`)
	cParameter   = regexp.MustCompile(`(?: |(\*))\w+([,)])`)
)

// A struct is one line, since callers allocate it and so one more field is a break.
func TestPinnedCHeader(t *testing.T) {
	header, err := os.ReadFile("../../cmd/libtierstore/tierstore.h")
	must(t, err)
	var f facts
	for _, macro := range cMacro.FindAllSubmatch(header, -1) {
		f.addf("#define %s", macro[1])
	}
	code := strings.Join(strings.Fields(cNoise.ReplaceAllString(string(header), "")), " ")
	for _, declaration := range cDeclaration.FindAllString(code, -1) {
		declaration = strings.TrimSpace(declaration)
		enum := cEnum.FindStringSubmatch(declaration)
		if enum == nil {
			if !strings.HasPrefix(declaration, "typedef") {
				declaration = cParameter.ReplaceAllString(declaration, "$1$2")
			}
			f.addf("%s", declaration)
			continue
		}
		for value := range strings.SplitSeq(strings.Trim(enum[1], ", "), ", ") {
			if !strings.Contains(value, "=") {
				t.Errorf("%s has no number of its own, so its neighbours could change it; give it one", value)
			}
			f.addf("enum %s %s", enum[2], value)
		}
	}
	Check(t, "testdata/c.txt", f)
}

func TestPinnedCOptions(t *testing.T) {
	library := loadModule(t).source(t, "cmd/libtierstore")
	var f facts
	for function, options := range map[string]string{
		"tierstore_open": "storeOptions", "tierstore_set_budget": "budgets", "tierstore_load": "loadOptions",
	} {
		f.addJSON(t, function+" ", typeIn(t, library.Package, options))
	}
	Check(t, "testdata/c_options.txt", f)
}
