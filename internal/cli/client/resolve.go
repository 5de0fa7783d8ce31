package client

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/exit"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/homes"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

// Named is a volume, a snapshot or a group snapshot.
type Named interface {
	GetId() string
	GetName() string
}

// Source is a volume or a snapshot that a new volume can be a copy of.
type Source interface {
	Named
	GetBlock() bool
}

// NodeOfID returns the node key in a text of the form UUID@NODE. Such a text is never taken for a name,
// so that repeating a delete by ID cannot hit a second volume.
func NodeOfID(ref string) (node string, isID bool) {
	local, node, ok := ident.Split(ref)
	return node, ok && ident.IsUUID(local)
}

// canBeName is false for a text that CSI cannot carry.
func canBeName(ref string) bool { return utf8.ValidString(ref) }

// matches finds all that a name or an ID can mean, or fails. What several nodes have is there once for each that was asked.
func matches[T Named](ctx context.Context, c *Client, list lister[T], q Query) ([]T, error) {
	if !canBeName(q.Match) {
		return nil, nil
	}
	if _, isID := NodeOfID(q.Match); isID {
		found, _, err := withID(ctx, c, list, q, func(T) bool { return true })
		return found, err
	}
	found, silence := Gather(ctx, c, list, q)
	// A node gives a name only once, so the one that made the match has no other of that name.
	if silent := SilentKeys(silence); len(silent) == 1 && len(found) > 0 && silent[0] == ident.Node(found[0].GetId()) {
		q.Certain = false
	}
	return found, c.checkSilentNodes(silence, q, len(found))
}

// checkSilentNodes decides whether a name may be used although Gather has failed, after it has found some matches.
func (c *Client) checkSilentNodes(silence error, q Query, found int) error {
	if c.IsSilence(silence) && (q.Certain || found == 0) {
		return exit.Errorf(exit.Unavailable, "cannot tell what %q means while a node is silent: give an ID, or --node\n%s",
			q.Match, exit.Message(silence))
	}
	return c.warnOfSilentNodes(silence, q.Match)
}

// IsSilence reports whether an error of Gather says only that some nodes did not answer.
func (c *Client) IsSilence(err error) bool {
	return err != nil && c.Scope == "" && exit.Code(err) == exit.Unavailable
}

// warnOfSilentNodes turns the silence of some nodes into a warning that they may have the name too.
func (c *Client) warnOfSilentNodes(err error, name string) error {
	if !c.IsSilence(err) {
		return err
	}
	c.Warn(fmt.Sprintf("a node that cannot be asked may have the name %q too\n%s", name, exit.Message(err)))
	return nil
}

// exactlyOne returns the one match.
func exactlyOne[T Named](c *Client, kind, ref string, found []T) (none T, err error) {
	switch {
	case len(found) == 1:
		return found[0], nil
	case len(found) > 1:
		ids := make([]string, len(found))
		for i, item := range found {
			ids[i] = item.GetId()
			if v, isVolume := Named(item).(*adminpb.Volume); isVolume && v.GetDeleted() != 0 {
				ids[i] += "  " + cmp.Or(homes.Remnant(v), "the volume") + ", deleted " + time.Unix(v.GetDeleted(), 0).Format(time.DateTime+" MST")
			}
		}
		return none, exit.Errorf(exit.Conflict, "%q means more than one %s; give one of these IDs:\n%s", ref, kind, strings.Join(ids, "\n"))
	case c.Scope != "":
		return none, exit.Errorf(exit.NotFound, "node %s has no %s %q", c.Scope, kind, ref)
	case kind == "volume" && !strings.ContainsAny(ref, "/@"):
		return none, exit.Errorf(exit.NotFound, "there is no volume %q: give its name, or its claim as NAMESPACE/NAME", ref)
	default:
		return none, exit.Errorf(exit.NotFound, "there is no %s %q", kind, ref)
	}
}

// findOne resolves a name or an ID. merge makes one of the copies that several nodes have.
func findOne[T Named](ctx context.Context, c *Client, kind string, list lister[T], merge func([]T) []T, q Query) (none T, err error) {
	found, err := matches(ctx, c, list, q)
	if err != nil {
		return none, err
	}
	if q.Deleted {
		kind = "deleted " + kind
	}
	return exactlyOne(c, kind, q.Match, merge(found))
}

// ForEach resolves every reference with certainty, and only then acts on each, until one fails.
func ForEach[T Named](ctx context.Context, find func(context.Context, Query) (T, error), q Query, refs []string, act func(T) error) (err error) {
	found := make([]T, len(refs))
	for i, ref := range refs {
		q.Match, q.Certain = ref, true
		if found[i], err = find(ctx, q); err != nil {
			return err
		}
	}
	for _, item := range found {
		if err := act(item); err != nil {
			return err
		}
	}
	return nil
}

// FindSource resolves a snapshot or a volume on any node, whatever the client's scope.
func (c *Client) FindSource(ctx context.Context, ref string) (Source, error) {
	everywhere, q := c.Unscoped(), Query{Match: ref}
	both := func(ctx context.Context, node string, q Query) (found []Source, err error) {
		snapshots, err := c.SnapshotsOn(ctx, node, q)
		for _, snapshot := range snapshots {
			found = append(found, snapshot)
		}
		if err != nil {
			return found, err
		}
		volumes, err := c.VolumesOn(ctx, node, q)
		for _, volume := range volumes {
			found = append(found, volume)
		}
		return found, err
	}
	found, err := matches(ctx, everywhere, both, q)
	if err != nil {
		return nil, err
	}
	return exactlyOne(everywhere, "snapshot or volume", ref, distinct(found))
}

// distinct keeps the first of those that have the same ID.
func distinct[T Named](found []T) []T {
	slices.SortStableFunc(found, func(a, b T) int { return strings.Compare(a.GetId(), b.GetId()) })
	return slices.CompactFunc(found, func(a, b T) bool { return a.GetId() == b.GetId() })
}

// LocalKey is the key of the driver's own node. A gateway has none.
func (c *Client) LocalKey(ctx context.Context) (string, error) {
	self, err := c.Admin.GetInventory(ctx, &adminpb.GetInventoryRequest{})
	return self.GetKey(), err
}

// CheckName refuses a name for something new that is invalid, or could never be looked up.
func CheckName(name string) error {
	if err := ident.CheckName(name); err != nil {
		return exit.Errorf(exit.Invalid, "%v", err)
	}
	if _, isID := NodeOfID(name); isID {
		return exit.Errorf(exit.Invalid, "the name %q has the form of an ID: choose another", name)
	}
	return nil
}

// CheckNameIsFree refuses a name for a new volume that is invalid, or that a volume has.
func (c *Client) CheckNameIsFree(ctx context.Context, name, fix string) error {
	if err := CheckName(name); err != nil {
		return err
	}
	holders, silence := Gather(ctx, c, c.VolumesOn, Query{Match: name})
	if i := slices.IndexFunc(holders, func(v *adminpb.Volume) bool { return v.GetName() == name }); i >= 0 {
		return exit.Errorf(exit.Conflict, "volume %q exists (%s), and %s", name, holders[i].GetId(), fix)
	}
	return c.warnOfSilentNodes(silence, name)
}

// ContentSource names a snapshot or a volume as the source of a copy.
func ContentSource(source Source) *csi.VolumeContentSource {
	if _, ok := source.(*adminpb.Snapshot); ok {
		return &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Snapshot{
			Snapshot: &csi.VolumeContentSource_SnapshotSource{SnapshotId: source.GetId()},
		}}
	}
	return &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Volume{
		Volume: &csi.VolumeContentSource_VolumeSource{VolumeId: source.GetId()},
	}}
}

// ByName orders by name, and then by ID.
func ByName[T Named](a, b T) int {
	return cmp.Or(strings.Compare(a.GetName(), b.GetName()), strings.Compare(a.GetId(), b.GetId()))
}
