package pins

import (
	"go/ast"
	"go/constant"
	"go/types"
	"strings"
	"testing"

	"github.com/tierstore/tierstore/internal/control/wire"
)

func TestPinnedProtocol(t *testing.T) {
	m := loadModule(t)
	control, backend, names := m.source(t, "internal/control"), m.exported(t, "internal/backend"), m.exported(t, "internal/control/wire")
	var f facts
	for version := wire.Versions.Min; version <= wire.Versions.Max; version++ {
		f.addf("version %d", version)
	}
	for _, name := range names.Scope().Names() {
		if c, ok := names.Scope().Lookup(name).(*types.Const); ok {
			f.addf("name %s", c.Val())
		}
	}
	f.addf("name %s", control.Scope().Lookup("helloMethod").(*types.Const).Val())

	// The bodies that no handler's signature shows.
	for body, typ := range map[string]types.Type{
		"frame":                           typeIn(t, control.Package, "frame"),
		"call hello params":               typeIn(t, control.Package, "Versions"),
		"call hello result":               typeIn(t, control.Package, "welcome"),
		"call status result":              typeIn(t, backend, "Status"),
		"call borrow params":              typeIn(t, names, "BorrowParams"),
		"call borrow result":              typeIn(t, names, "Lender"),
		"call export result":              types.NewSlice(typeIn(t, m.exported(t, "vram"), "Loan")),
		"call warm,pin,unpin,wake params": typeIn(t, names, "Target"),
		"call warm,pin,unpin,wake result": typeIn(t, backend, "ModelStatus"),
		"notice recall params":            typeIn(t, names, "Recalled"),
	} {
		f.addJSON(t, body+" ", typ)
	}
	for _, s := range []*source{control, m.source(t, "internal/share"), m.source(t, "internal/share/server"), m.source(t, "internal/share/client")} {
		for _, file := range s.files {
			for node := range ast.Preorder(file) {
				f.addHandler(t, s, node)
				f.addErrorCode(s, node)
			}
		}
	}
	Check(t, "testdata/protocol.txt", f)
}

// addHandler adds the method or notice that node registers, if any.
func (f *facts) addHandler(t *testing.T, s *source, node ast.Node) {
	t.Helper()
	var key, handler ast.Expr
	switch node := node.(type) {
	case *ast.KeyValueExpr:
		key, handler = node.Key, node.Value
	case *ast.AssignStmt:
		if index, ok := node.Lhs[0].(*ast.IndexExpr); ok {
			key, handler = index.Index, node.Rhs[0]
		}
	}
	name := s.text(key)
	if name == "" || s.info.TypeOf(handler) == nil {
		return
	}
	sig, ok := s.info.TypeOf(handler).Underlying().(*types.Signature)
	if !ok || !strings.Contains(spell(sig), "*internal/control.Message") {
		return
	}
	kind := "call"
	if sig.Results().Len() < 2 {
		kind = "notice"
	}
	f.addf("%s %s", kind, name)

	// An adapter such as control.Handle has the bodies as its type arguments.
	if call, ok := handler.(*ast.CallExpr); ok {
		adapter, _ := call.Fun.(*ast.Ident)
		if selector, ok := call.Fun.(*ast.SelectorExpr); ok {
			adapter = selector.Sel
		}
		bodies := s.info.Instances[adapter].TypeArgs
		for i, role := range []string{"params", "result"}[:bodies.Len()] {
			if body := bodies.At(i); !types.IsInterface(body) && spell(body) != "internal/control.WithFiles" {
				f.addJSON(t, kind+" "+name+" "+role+" ", body)
			}
		}
	}
}

// addErrorCode adds the code that node defines, if any, with the keys of its detail.
func (f *facts) addErrorCode(s *source, node ast.Node) {
	literal, ok := node.(*ast.CompositeLit)
	if !ok {
		return
	}
	if typ := spell(s.info.TypeOf(literal)); typ != "internal/control.Code" && typ != "internal/control.Error" {
		return
	}
	var code string
	for _, element := range literal.Elts {
		switch field := element.(*ast.KeyValueExpr); types.ExprString(field.Key) {
		case "Name", "Code":
			code = s.text(field.Value)
			f.addf("error %s", code)
		case "Detail":
			for _, key := range s.keysIn(types.ExprString(field.Value)) {
				f.addf("error %s detail .%s", code, key)
			}
		}
	}
}

// keysIn returns the keys of the map literals in a function.
func (s *source) keysIn(function string) (keys []string) {
	for _, file := range s.files {
		for _, decl := range file.Decls {
			if fn, ok := decl.(*ast.FuncDecl); !ok || fn.Name.Name != function {
				continue
			}
			for node := range ast.Preorder(decl) {
				if pair, ok := node.(*ast.KeyValueExpr); ok {
					keys = append(keys, s.text(pair.Key))
				}
			}
		}
	}
	return keys
}

// text returns the value of a string constant, or else nothing.
func (s *source) text(e ast.Expr) string {
	if value := s.info.Types[e].Value; value != nil && value.Kind() == constant.String {
		return constant.StringVal(value)
	}
	return ""
}
