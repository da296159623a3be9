package pins

import (
	"cmp"
	"encoding/json"
	"go/types"
	"reflect"
	"strings"
	"testing"

	"github.com/tierstore/tierstore/stats"
)

// addJSON adds a line for each value in the JSON form of typ, with a path as jq would write it.
func (f *facts) addJSON(t *testing.T, path string, typ types.Type) {
	t.Helper()
	f.addValue(t, path, typ, "")
}

func (f *facts) addValue(t *testing.T, path string, typ types.Type, note string) {
	t.Helper()
	typ = types.Unalias(pointee(typ))
	kind := jsonKind(t, typ)
	f.addf("%s %s%s", strings.TrimSpace(path), kind, note)
	if kind != "object" && kind != "array" {
		return
	}
	switch under := typ.Underlying().(type) {
	case *types.Struct:
		f.addMembers(t, path, under)
	case *types.Map:
		f.addJSON(t, path+".*", under.Elem())
	case interface{ Elem() types.Type }:
		f.addJSON(t, path+"[]", under.Elem())
	}
}

func (f *facts) addMembers(t *testing.T, path string, s *types.Struct) {
	t.Helper()
	for i := range s.NumFields() {
		field := s.Field(i)
		name, options, _ := strings.Cut(reflect.StructTag(s.Tag(i)).Get("json"), ",")
		inner, isStruct := pointee(field.Type()).Underlying().(*types.Struct)
		switch {
		case field.Embedded() && isStruct && name == "":
			f.addMembers(t, path, inner)
		case field.Exported() && name != "-":
			note := strings.NewReplacer("omitempty", "optional", "omitzero", "optional").Replace(options)
			f.addValue(t, path+"."+cmp.Or(name, field.Name()), field.Type(), strings.TrimRight(" "+note, " "))
		}
	}
}

// ownForms are the types that write their own JSON.
var ownForms = map[string]string{
	"stats.Snapshot":           "snapshot",
	"time.Time":                "string",
	"encoding/json.RawMessage": "any",
}

func jsonKind(t *testing.T, typ types.Type) string {
	t.Helper()
	has := func(method string) bool { return types.NewMethodSet(types.NewPointer(typ)).Lookup(nil, method) != nil }
	switch form := ownForms[spell(typ)]; {
	case form != "":
		return form
	case has("MarshalJSON"):
		t.Fatalf("%s writes its own JSON; pin what it writes, and add it to ownForms", spell(typ))
	case has("MarshalText"):
		return "string"
	case has("UnmarshalJSON"):
		return "any"
	}
	switch under := typ.Underlying().(type) {
	case *types.Struct, *types.Map:
		return "object"
	case *types.Slice, *types.Array:
		return "array"
	case *types.Basic:
		for info, kind := range map[types.BasicInfo]string{
			types.IsBoolean: "boolean", types.IsInteger: "integer", types.IsFloat: "number", types.IsString: "string",
		} {
			if under.Info()&info != 0 {
				return kind
			}
		}
	}
	return "any"
}

func TestPinnedSnapshot(t *testing.T) {
	var f facts
	f.addMembers(t, "", typeIn(t, loadModule(t).exported(t, "stats"), "Snapshot").Underlying().(*types.Struct))
	declared := strings.Join(f, "\n")

	text, err := json.Marshal(stats.Snapshot{})
	must(t, err)
	var written map[string]any
	must(t, json.Unmarshal(text, &written))
	for name := range written {
		if !strings.Contains(declared, "."+name+" ") {
			f.addf(".%s number", name) // a derived figure
		}
	}
	Check(t, "testdata/snapshot.txt", f)
}

// reports names the commands that print each of tierctl's reports.
var reports = map[string]string{
	"benchReport": "bench", "writtenReport": "bench --write-reference", "budgetReport": "budget",
	"cacheListing": "cache list", "cachePruned": "cache prune", "cacheVerified": "cache verify",
	"completionReport": "completion", "demoReport": "demo", "doctorReport": "doctor", "inspectReport": "inspect",
	"listing": "ls", "modelReport": "load", "unloadedReport": "unload", "packReport": "pack", "planReport": "plan",
	"pullReport": "pull", "runReport": "run", "simulateReport": "simulate", "tracedReport": "trace",
	"verifyReport": "verify", "versionReport": "--version",

	"setup":       "", // a part of others
	"statsReport": "", // writes its own JSON, which tierctl's tests pin
}

func TestPinnedReports(t *testing.T) {
	m := loadModule(t)
	tierctl := m.source(t, "cmd/tierctl")
	report := typeIn(t, tierctl.Package, "report").Underlying().(*types.Interface)
	var f facts
	for _, name := range tierctl.Scope().Names() {
		object, ok := tierctl.Scope().Lookup(name).(*types.TypeName)
		if !ok || !types.Implements(types.NewPointer(object.Type()), report) {
			continue
		}
		if command, known := reports[name]; !known {
			t.Errorf("%s is a new report; add it to reports, with its command", name)
		} else if command != "" {
			f.addJSON(t, command+" ", object.Type())
		}
	}
	f.addJSON(t, "top ", typeIn(t, m.exported(t, "tiered"), "Status"))
	Check(t, "testdata/reports.txt", f)
}
