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

const parallelHeads = 16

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
	in := &sdk.HeadObjectInput{Bucket: &b.name, Key: aws.String(folder + name), ChecksumMode: types.ChecksumModeEnabled, RequestPayer: b.payer}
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
