package hostvol

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/google/uuid"

	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// creation is a volume on its way to being made.
type creation struct {
	volume *volume
	plugin Plugin
	plan   Plan
	source *source  // nil for an empty volume
	flags  []string // that it is to be mounted with
}

// Room returns nil if Create would take on the spec now, and otherwise the reason.
func (m *Manager) Room(spec Spec) error {
	o, err := checkSpec(spec)
	if err != nil {
		return about("volume", spec.Name, err)
	}
	src, err := m.openSource(m.ctx, spec.Source, spec.Archive)
	if err == nil {
		defer src.close()
		_, err = m.admit(m.ctx, spec, o, src, false)
	}
	return about("volume", spec.Name, err)
}

// admit chooses the plugin and the first disk that can serve. With take, it holds the name and the room.
func (m *Manager) admit(ctx context.Context, spec Spec, o options, src *source, take bool) (*creation, error) {
	content := src.content()
	rec := state.Volume{
		ID: uuid.NewString(), Name: spec.Name, Phase: state.Creating, Created: time.Now().UnixNano(),
		Namespace: o.namespace, Plugin: o.pluginFor(spec.Access, content), Parameters: o.rest, Shared: o.shared, Volatile: o.volatile,
		Claim: spec.Claim, Requested: spec.Size.Min,
		FromSnapshot: spec.Source.Snapshot, FromVolume: spec.Source.Volume, FromArchive: spec.Archive != nil,
		Block: spec.Access.Block, Filesystem: spec.Access.Filesystem, Asked: spec.Size.bounds(defaultBytes),
	}
	if content != nil {
		if err := content.shape(&rec, spec.Size); err != nil {
			return nil, err
		}
	}
	plugin, err := m.plugins.healthy(ctx, rec.Plugin)
	if err != nil {
		return nil, ofThisNode(err)
	}
	disks, err := m.candidates(o.disk, src.diskName())
	if err != nil {
		return nil, err
	}
	var refusal error
	for _, d := range disks {
		c := &creation{volume: new(volume), plugin: plugin, source: src, flags: spec.MountFlags}
		err := m.admitOn(ctx, d, c, rec, take)
		if err == nil {
			return c, nil
		}
		// A disk that is merely full says more than one that could never serve.
		if refusal == nil || errors.Is(refusal, ErrPrecondition) && !errors.Is(err, ErrPrecondition) {
			refusal = err
		}
	}
	return nil, ofThisNode(refusal)
}

// ofThisNode marks a refusal that comes from the state of this node's plugins and disks.
func ofThisNode(err error) error {
	if errors.Is(err, ErrPrecondition) {
		return notHere{err}
	}
	return err
}

// candidates returns the named disk, or all, the source's first since a copy there can share its blocks.
func (m *Manager) candidates(named, sources string) ([]*disk, error) {
	if named == "" {
		if d := m.disk(sources); d != nil {
			return append([]*disk{d}, slices.DeleteFunc(slices.Clone(m.disks), func(other *disk) bool { return other == d })...), nil
		}
		return m.disks, nil
	}
	if d := m.disk(named); d != nil {
		return []*disk{d}, nil
	}
	names := make([]string, len(m.disks))
	for i, d := range m.disks {
		names[i] = d.name
	}
	return nil, ErrInvalid.Errorf("there is no disk %q on this node: use one of %s", named, strings.Join(names, ", "))
}

func (m *Manager) admitOn(ctx context.Context, d *disk, c *creation, rec state.Volume, take bool) error {
	s, err := m.measure(d)
	if err != nil {
		return err
	}
	rec.Disk = d.name
	if c.plan, err = m.plan(c.plugin, &rec, rec.Asked, true); err != nil {
		return err
	}
	rec.Asked = c.plan.widen(rec.Asked)
	rec.Bytes, rec.Enforced, rec.Managed, rec.Thin = rec.Asked.Min, c.plan.Enforced, c.plan.Managed, c.plan.Thin
	rec.Requested = cmp.Or(rec.Requested, rec.Bytes)
	if c.plan.Managed {
		rec.Filesystem = c.plan.Filesystem
	}
	// A workload sees the sectors of raw block, and a copy keeps those that its filesystem was made for.
	if c.plan.Image && !rec.Block && c.source.content() == nil {
		rec.SectorBytes = d.sectorBytes()
	}
	if err := cmp.Or(checkFlags(&rec, c.flags), c.source.suits(&rec, c.plan)); err != nil {
		return err
	}
	// An advisory volume needs no room by the count, but is of no use on a full disk.
	if full := diskProblem(s, nil); full != nil && rec.Managed {
		return ErrNoRoom.Errorf("%s", full.Message)
	}
	if rec.Managed && !c.plan.thick() {
		if err := m.checkRoomForCopy(ctx, c.source, s); err != nil {
			return err
		}
	}

	m.mu.Lock()
	defer m.mu.Unlock()
	if err := m.fits(s, reservation(&rec), c.plan.thick()); err != nil || !take {
		return err
	}
	rec.ID = cmp.Or(m.leftoverID(&rec), rec.ID)
	c.volume.rec.Store(&rec)
	m.account(rec.Disk, &c.volume.reserved, reservation(&rec))
	m.volumes.add(rec.ID, rec.Name, c.volume)
	return nil
}

// plan asks a plugin what it would do. It may round up as far as the caller's own limit.
func (m *Manager) plan(plugin Plugin, rec *state.Volume, asked state.Bounds, first bool) (Plan, error) {
	planner, ok := plugin.(Planner)
	if !ok {
		return Plan{}, nil
	}
	req := m.request(rec, asked, first)
	req.MaxBytes = cmp.Or(asked.Limit, maxBytes)
	return planner.Plan(req)
}

func (p Plan) widen(b state.Bounds) state.Bounds {
	b.Min = max(b.Min, p.Bytes)
	b.Max = max(b.Max, b.Min)
	return b
}

// request describes a record, whose disk is configured, to its plugin.
func (m *Manager) request(rec *state.Volume, asked state.Bounds, first bool) Request {
	d := m.disk(rec.Disk)
	req := Request{
		ID: rec.ID, Name: rec.Name, Namespace: rec.Namespace, Parameters: rec.Parameters,
		MinBytes: asked.Min, MaxBytes: asked.Max, Block: rec.Block, Filesystem: rec.Filesystem,
		VolumesDir: d.path(volumesDir), TrashDir: d.path(trashDir), Path: cmp.Or(rec.Path, d.path(volumesDir, rec.ID)), First: first,
		TrashIsPurged: true,
	}
	if !first {
		req.HadBytes = rec.Bytes
	}
	return req
}
