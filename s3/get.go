package s3

import (
	"context"
	"errors"
	"fmt"
	"io"
	"path"
	"strings"

	"github.com/aws/aws-sdk-go-v2/aws"
	sdk "github.com/aws/aws-sdk-go-v2/service/s3"

	"github.com/tierstore/tierstore/internal/origin"
)

func (b *bucket) Get(ctx context.Context, o origin.Object, off, n int64) (io.ReadCloser, error) {
	p, folder := parsePin(o.Version), b.prefix()
	if p.beside {
		folder, _ = path.Split(b.key)
	}
	key := folder + o.Name
	if p.etag == "" {
		return nil, fmt.Errorf("the server gives no ETag for %s, so a change could go unseen; use a server that does", b.url(key))
	}
	if n == 0 { // which no Range header can ask for
		return io.NopCloser(strings.NewReader("")), nil
	}
	out, err := b.get(ctx, key, p, fmt.Sprintf("bytes=%d-%d", off, off+n-1))
	if errors.Is(err, origin.ErrAbsent) {
		return nil, b.changed(key)
	} else if err != nil {
		return nil, err
	}
	if err := b.check(out, key, p, o.Size, off, n); err != nil {
		out.Body.Close()
		return nil, err
	}
	return out.Body, nil
}

func (b *bucket) get(ctx context.Context, key string, p pin, span string) (*sdk.GetObjectOutput, error) {
	in := &sdk.GetObjectInput{Bucket: &b.name, Key: &key, Range: &span, RequestPayer: b.payer}
	if p.versionID != "" && !b.byETagOnly.Load() {
		in.VersionId = &p.versionID
	} else {
		in.IfMatch = aws.String(`"` + p.etag + `"`)
	}
	out, err := call(ctx, b, b.client.GetObject, in)
	if err == nil {
		return out, nil
	}
	err = b.explain(ctx, err, "s3:GetObject", key)
	// Many policies grant s3:GetObject without s3:GetObjectVersion.
	if in.VersionId != nil && errors.Is(err, errForbidden) {
		if out, err = b.get(ctx, key, pin{etag: p.etag}, span); err == nil {
			b.byETagOnly.Store(true)
		}
	}
	return out, err
}

// check trusts no server or proxy to have honoured the request's conditions.
func (b *bucket) check(out *sdk.GetObjectOutput, key string, p pin, size, off, n int64) error {
	etag, span := unquote(out.ETag), aws.ToString(out.ContentRange)
	switch {
	case etag == "":
		return origin.Transient{Err: fmt.Errorf("an answer for %s had no ETag; check for a proxy in the way", b.url(key))}
	case etag != p.etag:
		return b.changed(key)
	case span == fmt.Sprintf("bytes %d-%d/%d", off, off+n-1, size):
		return nil
	case span == "" && n == size && aws.ToInt64(out.ContentLength) == size:
		return nil
	}
	return origin.Transient{Err: fmt.Errorf("the server did not send the range of %s that was asked for; check for a proxy that drops the Range header", b.url(key))}
}

func (b *bucket) changed(key string) error {
	return fmt.Errorf("%w: %s was replaced or deleted; load the model again, and publish new weights under a new prefix or in a bucket with versioning", origin.ErrChanged, b.url(key))
}
