// Package restorable finds what a new claim can start from: a deleted volume that is still kept, or a backup.
// The operator uses it to tell a tenant of these, and the proxy to restore one, so the two agree.
package restorable

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"
	"unique"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/api/wire"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/homes"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

const (
	// Annotation is how a claim asks for a restore. Its value is Latest, or the ID of a Source.
	Annotation = "hostpath.csi.local/restore"
	// Latest asks for the newest data of a claim with the same namespace and name.
	Latest = "latest"

	// accidentSpan is how long a volume that was made empty by accident may go unnoticed.
	accidentSpan = 72 * time.Hour
)

// Source is a kept volume or a backup.
type Source struct {
	ID, VolumeID string
	Claim        string // NAMESPACE/NAME, as the driver has recorded it
	AsOf         int64  // in Unix seconds, when the volume was deleted or the backup taken
	Since        int64  // in Unix seconds, when the volume is known to have existed already
	Bytes        int64
	Block        bool
	HadSource    bool // the volume is known not to have begun empty
}

// IsKept reports whether the source is a volume, and not a backup.
func (s Source) IsKept() bool { return s.ID == s.VolumeID }

func (s Source) String() string {
	at := time.Unix(s.AsOf, 0).UTC().Format(time.RFC3339)
	if s.IsKept() {
		return fmt.Sprintf("the volume %s, deleted at %s (%s)", s.ID, at, volume.Human(s.Bytes))
	}
	return fmt.Sprintf("the backup %s of %s (%s)", s.ID, at, volume.Human(s.Bytes))
}

// Kept returns the volumes that an undelete would bring back with their last writes.
func Kept(volumes []*adminpb.Volume) (kept []Source) {
	isDataGone := func(p *wire.Problem) bool { return p.GetUnusable() && p.GetReason() == string(volume.DataGone) }
	for _, v := range volumes {
		if v.GetDeleted() != 0 && homes.Remnant(v) == "" && !slices.ContainsFunc(v.GetProblems(), isDataGone) {
			kept = append(kept, Source{
				ID: v.GetId(), VolumeID: v.GetId(), Claim: v.GetClaim(), AsOf: v.GetDeleted(), Since: v.GetCreated(),
				Bytes: v.GetBytes(), Block: v.GetBlock(), HadSource: v.GetSource() != "",
			})
		}
	}
	return kept
}

// Backups reads a node's repository, which has the backups of all nodes. The oldest comes first.
func Backups(ctx context.Context, admin adminpb.AdminClient, req *adminpb.ListBackupsRequest) (backups []Source, _ error) {
	stream, err := admin.ListBackups(ctx, req)
	for err == nil {
		var b *adminpb.VolumeBackup
		if b, err = stream.Recv(); err == nil {
			// The backups of one volume share their strings, since there may be tens of thousands.
			backups = append(backups, Source{
				ID: b.GetId(), VolumeID: unique.Make(b.GetVolumeId()).Value(), Claim: unique.Make(b.GetVolumeClaim()).Value(),
				AsOf: b.GetCreated() / 1000, Since: b.GetCreated() / 1000, Bytes: b.GetBytes(), Block: b.GetBlock(),
			})
		}
	}
	if !errors.Is(err, io.EOF) {
		return nil, err
	}
	return backups, nil
}

// IsNoRepository reports whether Backups has failed because the node keeps no backups. A repository that is broken
// gives the same gRPC code, so only the text tells the two apart.
func IsNoRepository(err error) bool {
	return err != nil && strings.Contains(err.Error(), volume.ErrNoRepository.Error())
}

// Choose returns what Latest may mean for a claim, the newest first. That is usually one source, or none.
//
// It is several if the newest volume may be an accident: one that began empty and did not last, as when a StatefulSet
// makes its claim again before anyone has added the annotation. Only the tenant can then tell which data they want.
func Choose(sources []Source, claim string) []Source {
	byVolume := map[string]Source{}
	for _, s := range sources {
		if s.Claim != claim {
			continue
		}
		best, isKnown := byVolume[s.VolumeID]
		if !isKnown {
			best = s
		}
		since := min(best.Since, s.Since)
		if s.IsKept() || !best.IsKept() && s.AsOf >= best.AsOf {
			best = s
		}
		best.Since = since
		byVolume[s.VolumeID] = best
	}
	var choices []Source
	for _, s := range byVolume {
		choices = append(choices, s)
	}
	slices.SortFunc(choices, func(a, b Source) int { return cmp.Or(cmp.Compare(b.AsOf, a.AsOf), cmp.Compare(a.ID, b.ID)) })
	for i, s := range choices {
		if s.HadSource || s.AsOf-s.Since >= int64(accidentSpan.Seconds()) {
			return choices[:i+1]
		}
	}
	return choices
}

// Advice tells a tenant how to restore one of the sources that Choose has returned.
func Advice(choices []Source) string {
	if len(choices) == 1 {
		return fmt.Sprintf("To start from %s, delete this claim and create it again with the annotation %s: %s", choices[0], Annotation, choices[0].ID)
	}
	// An event has room for a few. The oldest is the likeliest to be from before the accidents.
	if len(choices) > 4 {
		choices = append(choices[:3:3], choices[len(choices)-1])
	}
	var each []string
	for _, s := range choices {
		each = append(each, s.String())
	}
	return fmt.Sprintf("Create this claim again with one of these IDs as the annotation %s: %s", Annotation, strings.Join(each, "; "))
}
