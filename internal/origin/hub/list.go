package hub

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"regexp"

	"github.com/tierstore/tierstore/internal/origin"
)

const (
	maxPageBytes = 64 << 20
	maxPages     = 1000
)

var nextPattern = regexp.MustCompile(`<[^>?]*\?([^>]+)>\s*;\s*rel="?next"?`)

// treeEntry is a file or folder, as the tree route lists it.
type treeEntry struct {
	Type, Path string
	Size       int64
	LFS        struct{ OID string } // the SHA-256, or asterisks in a gated repository
}

func (r *repo) List(ctx context.Context) (objects []origin.Object, file string, err error) {
	commit, err := r.pin(ctx)
	if err != nil {
		return nil, "", err
	}
	query := "recursive=true&expand=false"
	for range maxPages {
		p, err := r.page(ctx, commit, query)
		if err != nil {
			return nil, "", err
		}
		if objects, query = append(objects, p.objects...), p.next; query == "" {
			return objects, r.file, nil
		}
	}
	return nil, "", errors.New("the hub's listing does not come to an end; check HF_ENDPOINT")
}

// page is part of a commit's listing.
type page struct {
	objects []origin.Object
	next    string // only the query, since a mirror may pass on the hub's own host
}

// page remembers its results, so that a listing that is tried again does not start over.
func (r *repo) page(ctx context.Context, commit, query string) (p page, err error) {
	address := r.address("api/models/" + r.id + "/tree/" + commit)
	address.RawQuery = query
	if known, ok := r.pages.Load(address.String()); ok {
		return known.(page), nil
	}
	var entries []treeEntry
	header, err := r.getJSON(ctx, address, &entries)
	if err != nil {
		return p, err
	}
	for _, e := range entries {
		if e.Type == "file" {
			p.objects = append(p.objects, origin.Object{Name: e.Path, Size: e.Size, Version: commit, SHA256: sha256Pattern.FindString(e.LFS.OID)})
		}
	}
	if link := nextPattern.FindStringSubmatch(header.Get("Link")); link != nil {
		p.next = link[1]
	}
	r.pages.Store(address.String(), p)
	return p, nil
}

// pin returns the commit that the revision stands for.
func (r *repo) pin(ctx context.Context) (string, error) {
	if commitPattern.MatchString(r.revision) {
		return r.revision, nil
	}
	var info struct{ SHA string }
	if _, err := r.getJSON(ctx, r.address("api/models/"+r.id+"/revision/"+url.PathEscape(r.revision)), &info); err != nil {
		return "", err
	}
	if !commitPattern.MatchString(info.SHA) {
		return "", fmt.Errorf("%s names no commit for the revision; check that HF_ENDPOINT is a hub", r.endpoint.Host)
	}
	return info.SHA, nil
}

func (r *repo) getJSON(ctx context.Context, address *url.URL, into any) (http.Header, error) {
	resp, err := r.follow(ctx, address, func(*url.URL) string { return "" })
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return nil, r.refusal(resp)
	}
	body, err := io.ReadAll(io.LimitReader(resp.Body, maxPageBytes))
	if err != nil || json.Unmarshal(body, into) != nil {
		return nil, origin.Transient{Err: fmt.Errorf("the answer of %s is cut short, or is not a hub's", r.endpoint.Host)}
	}
	return resp.Header, nil
}
