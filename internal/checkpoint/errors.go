package checkpoint

import (
	"errors"
	"fmt"
	"strings"

	"github.com/tierstore/tierstore/internal/text"
)

// ErrInvalid is wrapped by every refusal of a checkpoint that is broken,
// incomplete, ambiguous or of another format. I/O errors do not wrap it.
var ErrInvalid = errors.New("invalid checkpoint")

// Remedies that several refusals share.
const (
	downloadAgain = "download it again"
	replaceFile   = "download or export it again"
	splitModel    = "if the model is really this large, store it as several smaller ones"
)

type refusal struct{ cause, remedy string }

func (r *refusal) Error() string { return r.cause + "; " + r.remedy }
func (r *refusal) Unwrap() error { return ErrInvalid }

func refuse(remedy, format string, args ...any) error {
	return &refusal{fmt.Sprintf(format, args...), remedy}
}

// corrupt refuses a file that breaks its format's rules.
func corrupt(format string, args ...any) error {
	return refuse(replaceFile, format, args...)
}

// inFile names the file or folder that err is about.
func inFile(path string, err error) error {
	return fmt.Errorf("%s: %w", path, err)
}

// printable makes a whole message safe at once, so that none can be forgotten,
// including those of the operating system, which quote file names as they are.
type printable struct{ error }

func (p printable) Error() string { return text.Safe(p.error.Error()) }
func (p printable) Unwrap() error { return p.error }

// list joins the first few names for a message.
func list(names []string) string {
	const shown = 8
	if len(names) > shown {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:shown], ", "), len(names)-shown)
	}
	return strings.Join(names, ", ")
}
