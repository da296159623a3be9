package s3

import (
	"context"
	"encoding/base64"
	"encoding/hex"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/aws/aws-sdk-go-v2/aws"
	sdk "github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"
	"golang.org/x/sync/errgroup"

	"github.com/tierstore/tierstore/internal/origin"
)

const (
	maxPages      = 100 // of up to 1,000 keys
	parallelHeads = 16
)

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
	in := &sdk.ListObjectsV2Input{Bucket: &b.name, Prefix: &prefix}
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

// isWeights picks the files that are worth a request each. The rest stay pinned by ETag.
func isWeights(name string) bool {
	return !strings.Contains(name, "/") && slices.Contains([]string{".safetensors", ".gguf"}, strings.ToLower(path.Ext(name)))
}

// describeAll adds what a listing lacks: version ids and hashes. Answers are kept
// until all have come, so that under throttling each try asks only for the rest.
func (b *bucket) describeAll(ctx context.Context, folder string, objects []origin.Object) error {
	var group errgroup.Group
	group.SetLimit(parallelHeads)
	for i, listed := range objects {
		if known, ok := b.described.Load(listed); ok {
			objects[i] = known.(origin.Object)
		} else if isWeights(listed.Name) {
			group.Go(func() (err error) {
				objects[i], err = b.describe(ctx, folder, listed)
				return err
			})
		}
	}
	err := group.Wait()
	if err == nil {
		b.described.Clear()
	}
	return err
}

func (b *bucket) describe(ctx context.Context, folder string, listed origin.Object) (origin.Object, error) {
	o, err := b.head(ctx, folder, listed.Name)
	if errors.Is(err, origin.ErrAbsent) || err == nil && parsePin(o.Version).etag != parsePin(listed.Version).etag {
		err = origin.Transient{Err: fmt.Errorf("%s changed while it was being listed; load it once its upload has ended", b.url(folder+listed.Name))}
	}
	if err == nil {
		b.described.Store(listed, o)
	}
	return o, err
}

func (b *bucket) head(ctx context.Context, folder, name string) (origin.Object, error) {
	in := &sdk.HeadObjectInput{Bucket: &b.name, Key: aws.String(folder + name), ChecksumMode: types.ChecksumModeEnabled}
	out, err := call(ctx, b, b.client.HeadObject, in)
	if err != nil {
		return origin.Object{}, b.explain(ctx, err, "s3:GetObject", folder+name)
	}
	if out.ContentLength == nil {
		return origin.Object{}, origin.Transient{Err: fmt.Errorf("an answer for %s had no length; check for a proxy in the way", b.url(folder+name))}
	}
	p := pin{etag: unquote(out.ETag)}
	// "null" is what a bucket gives when it will overwrite the object in place.
	if id := aws.ToString(out.VersionId); id != "null" {
		p.versionID = id
	}
	o := origin.Object{Name: name, Size: *out.ContentLength, Version: p.String()}
	// A multipart upload's SHA-256 is of its parts' hashes. Its ETag ends in their count.
	isWhole := out.ChecksumType == types.ChecksumTypeFullObject || out.ChecksumType == "" && !strings.Contains(p.etag, "-")
	if sum, err := base64.StdEncoding.DecodeString(aws.ToString(out.ChecksumSHA256)); err == nil && len(sum) == 32 && isWhole {
		o.SHA256 = hex.EncodeToString(sum)
	}
	return o, nil
}
