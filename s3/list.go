package s3

import (
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/aws/aws-sdk-go-v2/aws"
	sdk "github.com/aws/aws-sdk-go-v2/service/s3"

	"github.com/tierstore/tierstore/internal/origin"
)

const maxPages = 100 // of up to 1,000 keys

var errLong = errors.New("the listing is too long")

// List takes the key for a prefix if anything lies under it, and else for an object's.
func (b *bucket) List(ctx context.Context) ([]origin.Object, string, error) {
	prefix := b.prefix()
	objects, err := b.list(ctx, prefix, true, maxPages)
	switch {
	case len(objects) > 0:
		return objects, "", b.describeAll(ctx, prefix, objects)
	case prefix != b.key && (err == nil || errors.Is(err, errForbidden)):
		return b.listObject(ctx, err)
	case err == nil:
		err = b.empty()
	}
	return nil, "", err
}

func (b *bucket) prefix() string {
	if b.key == "" || strings.HasSuffix(b.key, "/") {
		return b.key
	}
	return b.key + "/"
}

func (b *bucket) empty() error {
	return fmt.Errorf("%w: the bucket has nothing at or under %s; check the prefix, whose case matters and which must end at a slash or a whole key", origin.ErrAbsent, b.url(b.key))
}

// listObject lists the object that the URL names, and its neighbours.
// refusal is why the key could not be listed as a prefix, if so.
func (b *bucket) listObject(ctx context.Context, refusal error) ([]origin.Object, string, error) {
	folder, file := path.Split(b.key)
	object, err := b.head(ctx, folder, file)
	switch {
	case refusal != nil && (errors.Is(err, origin.ErrAbsent) || errors.Is(err, errForbidden)):
		return nil, "", refusal
	case errors.Is(err, origin.ErrAbsent):
		return nil, "", b.empty()
	case err != nil:
		return nil, "", err
	}
	var objects []origin.Object
	if isIndex := strings.HasSuffix(file, ".json"); isIndex || strings.Contains(file, "-of-") {
		if objects, err = b.list(ctx, folder, isIndex, maxPages); err == nil {
			err = b.describeAll(ctx, folder, objects)
		}
	} else {
		// It can do without its neighbours, such as config.json, so they get one page.
		objects, err = b.list(ctx, folder, false, 1)
		if errors.Is(err, errForbidden) || errors.Is(err, errLong) {
			err = nil
		}
		objects = append(slices.DeleteFunc(objects, func(o origin.Object) bool { return o.Name == file }), object)
	}
	for i := range objects {
		objects[i] = beside(objects[i])
	}
	return objects, file, err
}

// list returns the objects under prefix, pinned by their ETags.
func (b *bucket) list(ctx context.Context, prefix string, deep bool, pages int) (objects []origin.Object, err error) {
	in := &sdk.ListObjectsV2Input{Bucket: &b.name, Prefix: &prefix, RequestPayer: b.payer}
	if !deep {
		in.Delimiter = aws.String("/")
	}
	for range pages {
		page, err := call(ctx, b, b.client.ListObjectsV2, in)
		if err != nil {
			return nil, b.explain(ctx, err, "s3:ListBucket", prefix)
		}
		for _, o := range page.Contents {
			// A key may be anything: a console's marker for a folder, or a name with "..".
			if name, ok := strings.CutPrefix(aws.ToString(o.Key), prefix); ok && isFileName(name) {
				objects = append(objects, origin.Object{Name: name, Size: aws.ToInt64(o.Size), Version: pin{etag: unquote(o.ETag)}.String()})
			}
		}
		if !aws.ToBool(page.IsTruncated) {
			return objects, nil
		}
		if in.ContinuationToken = page.NextContinuationToken; aws.ToString(in.ContinuationToken) == "" {
			return nil, fmt.Errorf("the server cut the listing of %s short, with no way to go on; it must support ListObjectsV2", b.url(prefix))
		}
	}
	return nil, fmt.Errorf("%w: %s runs past %d pages; give the model a prefix of its own", errLong, b.url(prefix), pages)
}

func isFileName(name string) bool {
	return !slices.ContainsFunc(strings.Split(name, "/"), func(part string) bool { return part == "" || part == "." || part == ".." })
}
