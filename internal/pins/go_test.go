package pins

import (
	"go/types"
	"slices"
	"strings"
	"testing"
)

func TestPinnedGoAPI(t *testing.T) {
	m := loadModule(t)
	var f facts
	for folder, p := range m.packages {
		if p.Name == "main" || slices.Contains(strings.Split(folder, "/"), "internal") {
			continue
		}
		scope := m.exported(t, folder).Scope()
		for _, name := range scope.Names() {
			if object := scope.Lookup(name); object.Exported() {
				f.addObject(folder+"."+name, object)
			}
		}
	}
	Check(t, "testdata/go.txt", f)
}

func (f *facts) addObject(name string, object types.Object) {
	switch object := object.(type) {
	case *types.Const:
		f.addf("%s const %s = %s", name, spell(object.Type()), object.Val().ExactString())
	case *types.Var:
		f.addf("%s var %s", name, spell(object.Type()))
	case *types.Func:
		f.addf("%s %s", name, spell(object.Type()))
	case *types.TypeName:
		if object.IsAlias() {
			f.addf("%s type = %s", name, spell(types.Unalias(object.Type())))
		}
		f.addType(name, types.Unalias(object.Type()))
	}
}

func (f *facts) addType(name string, typ types.Type) {
	if named, ok := typ.(*types.Named); ok {
		for param := range named.TypeParams().TypeParams() {
			f.addf("%s type parameter %d of %d %s", name, param.Index()+1, named.TypeParams().Len(), spell(param.Constraint()))
		}
	}
	switch under := typ.Underlying().(type) {
	case *types.Struct:
		f.addf("%s type struct", name)
		f.addFields(name, under)
	case *types.Interface:
		// One more method breaks every implementation, so it must change a line, unless only we can implement it.
		var methods []string
		for method := range under.Methods() {
			if !method.Exported() {
				methods = []string{"sealed"}
				break
			}
			methods = append(methods, method.Name())
		}
		f.addf("%s type interface {%s}", name, strings.Join(methods, ", "))
	default:
		f.addf("%s type %s", name, spell(under))
	}
	// What a value has, its pointer has too: a method that moves to the pointer loses a line.
	for kind, receiver := range map[string]types.Type{"method": typ, "pointer method": types.NewPointer(typ)} {
		for method := range types.NewMethodSet(receiver).Methods() {
			if method.Obj().Exported() {
				f.addf("%s.%s %s %s", name, method.Obj().Name(), kind, spell(method.Type()))
			}
		}
	}
}

func (f *facts) addFields(name string, s *types.Struct) {
	for field := range s.Fields() {
		if field.Exported() {
			f.addf("%s.%s field %s", name, field.Name(), spell(field.Type()))
		}
		if inner, ok := pointee(field.Type()).Underlying().(*types.Struct); ok && field.Embedded() {
			f.addFields(name, inner)
		}
	}
}

func pointee(typ types.Type) types.Type {
	if pointer, ok := typ.Underlying().(*types.Pointer); ok {
		return pointer.Elem()
	}
	return typ
}

// spell writes a type. It leaves out a function's parameter names, on which no caller depends.
func spell(typ types.Type) string {
	qualify := func(p *types.Package) string { return strings.TrimPrefix(p.Path(), modulePrefix) }
	if sig, ok := typ.(*types.Signature); ok && sig.TypeParams() == nil {
		typ = types.NewSignatureType(nil, nil, nil, unnamed(sig.Params()), unnamed(sig.Results()), sig.Variadic())
	}
	return types.TypeString(typ, qualify)
}

func unnamed(tuple *types.Tuple) *types.Tuple {
	var vars []*types.Var
	for v := range tuple.Variables() {
		vars = append(vars, types.NewParam(0, nil, "", v.Type()))
	}
	return types.NewTuple(vars...)
}
