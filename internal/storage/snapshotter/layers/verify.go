package layers

import (
	"context"
	"errors"
	"path/filepath"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/blocks"
	"github.com/hostpath-csi/hostpath-csi/internal/copy/transfer"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// listingLifetime is for how long Damage answers from one listing, as long as that shows nothing wrong.
const listingLifetime = 100 * time.Millisecond

func (s *Snapshotter) Damage(path string) error {
	damageIn := func(ls *listing) error {
		l, err := ls.at(path)
		if err != nil {
			return err
		}
		return ls.damageOf(l)
	}
	s.checked.Lock()
	recent, at := s.checked.listing, s.checked.at
	s.checked.Unlock()
	if time.Since(at) < listingLifetime && damageIn(recent) == nil {
		return nil
	}
	return s.withListing(filepath.Dir(path), func(ls *listing) error {
		s.checked.Lock()
		s.checked.listing, s.checked.at = ls, time.Now()
		s.checked.Unlock()
		return damageIn(ls)
	})
}

// Verify reads only what no older snapshot of the chain has, so all of a volume's together read each block once.
func (s *Snapshotter) Verify(ctx context.Context, path string, pace blocks.Pace) error {
	defer s.forgetListing()
	var own []*layer // the snapshot's, and the deleted ones behind it
	var v *view
	toRead := new(blocks.Set)
	err := s.withLayer(path, func(ls *listing, top *layer) error {
		chain, err := ls.chainOf(top)
		for i := 0; err == nil && i < len(chain) && (i == 0 || chain[i].isDeleted); i++ {
			var has *blocks.Set
			if has, err = chain[i].blocks(); err == nil {
				own, toRead = append(own, chain[i]), toRead.Union(has)
			}
			if chain[i].Parent == "" {
				toRead = blocks.All(top.Bytes)
			}
		}
		if err == nil {
			v, err = ls.open(top, toRead)
		}
		return err
	})
	if err != nil {
		return err
	}
	defer func() { _ = v.Close() }()
	if _, err := blocks.Copy(ctx, v, toRead, blocks.Discard{}, pace); err != nil {
		return err
	}
	for _, l := range own {
		if l.noted != nil {
			err = errors.Join(err, remove(l.notePath())) // Someone has put the file right.
		}
	}
	return err
}

func (s *Snapshotter) forgetListing() {
	s.checked.Lock()
	defer s.checked.Unlock()
	s.checked.at = time.Time{}
}

func (s *Snapshotter) VerifyImage(ctx context.Context, dir string, r *transfer.Read, pace blocks.Pace) (missed *blocks.Set, _ error) {
	var v *view
	var known *blocks.Set
	err := s.withListing(dir, func(ls *listing) (err error) {
		if head := ls.head(); head != nil {
			if known = r.Since(bookmarkOf(head.Snapshot)); known != nil {
				v, err = ls.open(head, nil)
			}
		}
		return err
	})
	if errors.Is(err, volume.ErrDamaged) || err == nil && v == nil {
		return new(blocks.Set), nil // The next snapshot compares checksums anyway.
	} else if err != nil {
		return nil, err
	}
	defer func() { _ = v.Close() }()
	had, err := v.checksums(ctx, nil)
	if err == nil {
		missed, err = blocks.Differences(ctx, r.Image, had, pace)
	}
	s.forgetListing()
	if err != nil && s.Damage(v.top.path) != nil {
		return new(blocks.Set), nil // The head has been deleted, or the next snapshot begins a new chain.
	} else if err != nil {
		return nil, err
	}
	meanwhile, err := r.Take()
	if err != nil {
		return nil, err
	}
	if s.Damage(v.top.path) != nil {
		return new(blocks.Set), nil
	}
	return missed.Subtract(known).Subtract(meanwhile), nil
}
