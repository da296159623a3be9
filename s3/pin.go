package s3

import (
	"net/url"
	"strings"

	"github.com/aws/aws-sdk-go-v2/aws"

	"github.com/tierstore/tierstore/internal/origin"
)

// pin is what an [origin.Object]'s Version holds: all that Get needs, since it
// may run in another process than List did.
type pin struct {
	etag      string
	versionID string // empty if the bucket keeps no versions
	beside    bool   // the object lies beside the URL's key, not under it
}

func (p pin) String() string {
	fields := url.Values{"etag": {p.etag}}
	if p.versionID != "" {
		fields.Set("id", p.versionID)
	}
	if p.beside {
		fields.Set("beside", "1")
	}
	return fields.Encode()
}

func parsePin(version string) pin {
	fields, _ := url.ParseQuery(version) // what is lost leaves no ETag, which Get refuses
	return pin{fields.Get("etag"), fields.Get("id"), fields.Has("beside")}
}

func beside(o origin.Object) origin.Object {
	p := parsePin(o.Version)
	p.beside = true
	o.Version = p.String()
	return o
}

func unquote(etag *string) string {
	return strings.Trim(strings.TrimPrefix(aws.ToString(etag), "W/"), `"`)
}
