package protocol

import (
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/api/wire"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/home"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/homespb"
	"github.com/hostpath-csi/hostpath-csi/internal/replication/ownership"
	"github.com/hostpath-csi/hostpath-csi/internal/storage/moments"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// Statement is a decoded homespb.Statement.
type Statement struct {
	ID string
	// Record is nil if the node has no home of the volume, or none that others may count on. Another node's record has
	// only the fields that the protocol carries.
	Record   *state.Volume
	Fault    string
	AsOf     time.Time
	NoCopy   bool
	Diverged []home.Divergence
	// SnapshotDigest is from digestOf.
	SnapshotDigest uint64
}

// Serves reports whether the sender is the primary, or is about to take over, and has no fault.
func (s Statement) Serves() bool {
	return s.Record != nil && s.Fault == "" && (s.Record.Replica.Role == ownership.Primary || s.Record.Replica.IsGranted())
}

// Reply is a decoded homespb.Reply.
type Reply struct {
	Statement
	Presence     volume.Presence
	Tombstone    *ownership.Tombstone
	LeftIn       ownership.Term // of the copy that a move has left
	Stopping     bool
	Contents     moments.Contents
	HearsPrimary bool
	InUse, Unfit string

	Snapshots        []ListedSnapshot
	DeletedSnapshots []string
	Findings         []Finding
	KeptAs           string
}

func encodeStatement(s Statement) *homespb.Statement {
	m := &homespb.Statement{VolumeId: wire.Text(s.ID), Fault: wire.Text(s.Fault), NoCopy: s.NoCopy, SnapshotDigest: s.SnapshotDigest}
	if !s.AsOf.IsZero() {
		m.AsOf = s.AsOf.UnixNano()
	}
	if s.Record != nil {
		m.Home, m.Whole, m.Definition = encodeHome(s.Record.Replica.Home), s.Record.Replica.OneStream, encodeDefinition(s.Record)
	}
	for _, d := range s.Diverged {
		m.Diverged = append(m.Diverged, &homespb.Divergence{Id: d.ID, Name: wire.Text(d.Name)})
	}
	return m
}

// DecodeStatement refuses a record that is not of the volume with the given ID, since its ID becomes part of paths.
func DecodeStatement(id string, m *homespb.Statement) (Statement, error) {
	s := Statement{ID: id, Fault: m.GetFault(), NoCopy: m.GetNoCopy(), SnapshotDigest: m.GetSnapshotDigest()}
	if m.GetAsOf() != 0 {
		s.AsOf = time.Unix(0, m.GetAsOf())
	}
	for _, d := range m.GetDiverged() {
		s.Diverged = append(s.Diverged, home.Divergence{ID: d.GetId(), Name: d.GetName()})
	}
	if m.GetHome() == nil {
		return s, nil
	}
	s.Record = decodeDefinition(m.GetDefinition())
	s.Record.Replica = &state.Replica{Home: decodeHome(m.GetHome()), OneStream: m.GetWhole()}
	if !ident.IsUUID(s.Record.ID) || s.Record.WholeID() != id {
		return Statement{}, volume.ErrUnavailable.Errorf("the other node has described volume %.80q in place of %.80q: see that node's log", s.Record.WholeID(), id)
	}
	return s, nil
}

// EncodeReply converts a reply to its message.
func EncodeReply(r Reply) *homespb.Reply {
	m := &homespb.Reply{
		Statement: encodeStatement(r.Statement), Presence: int32(r.Presence), Stopping: r.Stopping, HearsPrimary: r.HearsPrimary,
		Moments: EncodeMoments(r.Contents.Moments), Partial: EncodeMoment(r.Contents.Partial), Position: r.Contents.Position,
		InUse: wire.Text(r.InUse), Unfit: wire.Text(r.Unfit), LeftIn: EncodeTerm(r.LeftIn),
		DeletedSnapshots: r.DeletedSnapshots, KeptAs: wire.Text(r.KeptAs),
	}
	if r.Tombstone != nil {
		m.Tombstone = encodeHome(ownership.Home(*r.Tombstone))
	}
	for _, s := range r.Snapshots {
		m.Snapshots = append(m.Snapshots, encodeSnapshot(s))
	}
	for _, f := range r.Findings {
		m.Findings = append(m.Findings, &homespb.Finding{What: wire.Text(f.What), Repaired: f.IsRepaired})
	}
	return m
}

func decodeReply(id string, m *homespb.Reply) (Reply, error) {
	said, err := DecodeStatement(id, m.GetStatement())
	if err != nil {
		return Reply{}, err
	}
	r := Reply{
		Statement: said, Presence: volume.Presence(m.GetPresence()), Stopping: m.GetStopping(), HearsPrimary: m.GetHearsPrimary(),
		Contents: moments.Contents{Moments: DecodeMoments(m.GetMoments()), Partial: DecodeMoment(m.GetPartial()), Position: m.GetPosition()},
		InUse:    m.GetInUse(), Unfit: m.GetUnfit(), LeftIn: DecodeTerm(m.GetLeftIn()),
		Snapshots: decodeSnapshots(id, m.GetSnapshots()), DeletedSnapshots: m.GetDeletedSnapshots(), KeptAs: m.GetKeptAs(),
	}
	if m.GetTombstone() != nil {
		r.Tombstone = new(ownership.Tombstone(decodeHome(m.GetTombstone())))
	}
	for _, f := range m.GetFindings() {
		r.Findings = append(r.Findings, Finding{What: f.GetWhat(), IsRepaired: f.GetRepaired()})
	}
	return r, nil
}

func encodeHome(h ownership.Home) *homespb.Home {
	view := h.View
	return &homespb.Home{
		Node: h.Node, Copy: h.Copy, Role: string(h.Role), History: EncodeMoments(h.History), Kept: h.Kept, Erased: h.Erased,
		Term:   EncodeTerm(view.Term),
		Origin: EncodeMoments(view.Origin), Version: view.Version, Homes: view.Homes, Arriving: view.Arriving, Leaving: view.Leaving,
	}
}

func decodeHome(m *homespb.Home) ownership.Home {
	return ownership.Home{
		Node: m.GetNode(), Copy: m.GetCopy(), Role: ownership.Role(m.GetRole()), History: DecodeMoments(m.GetHistory()), Kept: m.GetKept(), Erased: m.GetErased(),
		View: ownership.View{
			Term:   DecodeTerm(m.GetTerm()),
			Origin: DecodeMoments(m.GetOrigin()), Version: m.GetVersion(), Homes: m.GetHomes(), Arriving: m.GetArriving(), Leaving: m.GetLeaving(),
		},
	}
}

// EncodeTerm converts a term to its message.
func EncodeTerm(t ownership.Term) *homespb.Term {
	return &homespb.Term{Generation: t.Generation, Promotions: t.Promotions, Epoch: t.Epoch, Primary: t.Primary, Copy: t.Copy}
}

// DecodeTerm is the inverse of EncodeTerm.
func DecodeTerm(m *homespb.Term) ownership.Term {
	return ownership.Term{Generation: m.GetGeneration(), Promotions: m.GetPromotions(), Epoch: m.GetEpoch(), Primary: m.GetPrimary(), Copy: m.GetCopy()}
}

// EncodeMoment converts a moment to its message.
func EncodeMoment(m ownership.Moment) *homespb.Moment {
	return &homespb.Moment{Branch: m.Branch, Serial: m.Serial}
}

// DecodeMoment is the inverse of EncodeMoment.
func DecodeMoment(m *homespb.Moment) ownership.Moment {
	return ownership.Moment{Branch: m.GetBranch(), Serial: m.GetSerial()}
}

// EncodeMoments converts a list of moments to its message.
func EncodeMoments(list []ownership.Moment) (encoded []*homespb.Moment) {
	for _, m := range list {
		encoded = append(encoded, EncodeMoment(m))
	}
	return encoded
}

// DecodeMoments is the inverse of EncodeMoments.
func DecodeMoments(list []*homespb.Moment) (decoded []ownership.Moment) {
	for _, m := range list {
		decoded = append(decoded, DecodeMoment(m))
	}
	return decoded
}

func encodeDefinition(v *state.Volume) *homespb.Definition {
	return &homespb.Definition{
		Id: v.ID, BornOn: v.BornOn, Name: wire.Text(v.Name), MadeAs: wire.Text(v.MadeAs), Maker: string(v.Maker),
		Namespace: wire.Text(v.Namespace), Claim: wire.Text(v.Claim), Owner: wire.Text(v.Owner),

		Created: v.Created, FromSnapshot: v.FromSnapshot, FromVolume: v.FromVolume, FromArchive: v.FromArchive,
		Restored: v.Restored, RestoredFrom: v.RestoredFrom, Unused: v.Unused, FirstUsed: v.FirstUsed,
		Deleted: v.Deleted, KeepUntil: v.KeepUntil, Unconfirmed: v.Unconfirmed,

		Plugin: wire.Text(v.Plugin), ConvertedFrom: wire.Text(v.ConvertedFrom), Parameters: v.Parameters, Mutable: v.Mutable, Disk: wire.Text(v.Disk),

		Kind: string(v.Kind), Filesystem: v.Filesystem, SectorBytes: int64(v.SectorBytes), Shared: v.Shared, Volatile: v.Volatile,
		Block: v.Block, Thin: v.Thin, Enforced: v.Enforced, Managed: v.Managed, Borrowed: v.Borrowed,

		Bytes: v.Bytes, Requested: v.Requested, AskedMin: v.Asked.Min, AskedMax: v.Asked.Max, AskedLimit: v.Asked.Limit,
		Answered: v.Answered, FilesystemBytes: v.FilesystemBytes, ExcessBytes: v.ExcessBytes, ChargedBytes: v.ChargedBytes,
	}
}

// decodeDefinition returns a ready record, since a node tells of no other.
func decodeDefinition(m *homespb.Definition) *state.Volume {
	return &state.Volume{
		Meta: state.Meta{Format: state.Format(), BornOn: m.GetBornOn(), Maker: state.Maker(m.GetMaker())}, Phase: state.Ready,
		ID: m.GetId(), Name: m.GetName(), MadeAs: m.GetMadeAs(), Namespace: m.GetNamespace(), Claim: m.GetClaim(), Owner: m.GetOwner(),

		Created: m.GetCreated(), FromSnapshot: m.GetFromSnapshot(), FromVolume: m.GetFromVolume(), FromArchive: m.GetFromArchive(),
		Restored: m.GetRestored(), RestoredFrom: m.GetRestoredFrom(), Unused: m.GetUnused(), FirstUsed: m.GetFirstUsed(),
		Deleted: m.GetDeleted(), KeepUntil: m.GetKeepUntil(), Unconfirmed: m.GetUnconfirmed(),

		Plugin: m.GetPlugin(), ConvertedFrom: m.GetConvertedFrom(), Parameters: m.GetParameters(), Mutable: m.GetMutable(), Disk: m.GetDisk(),

		Kind: state.Kind(m.GetKind()), Filesystem: m.GetFilesystem(), SectorBytes: int(m.GetSectorBytes()), Shared: m.GetShared(), Volatile: m.GetVolatile(),
		Block: m.GetBlock(), Thin: m.GetThin(), Enforced: m.GetEnforced(), Managed: m.GetManaged(), Borrowed: m.GetBorrowed(),

		Bytes: m.GetBytes(), Requested: m.GetRequested(), Asked: state.Bounds{Min: m.GetAskedMin(), Max: m.GetAskedMax(), Limit: m.GetAskedLimit()},
		Answered: m.GetAnswered(), FilesystemBytes: m.GetFilesystemBytes(), ExcessBytes: m.GetExcessBytes(), ChargedBytes: m.GetChargedBytes(),
	}
}

// EncodeContent converts the description of a volume's content to its message.
func EncodeContent(c volume.Content) *homespb.Content {
	return &homespb.Content{
		Plugin: wire.Text(c.Plugin), Image: c.Image, Filesystem: c.Filesystem, SectorBytes: int64(c.SectorBytes), Advisory: c.Advisory, AnyKind: c.AnyKind, Owner: wire.Text(c.Owner),
		Bytes: c.Bytes, FilesystemBytes: c.FilesystemBytes, DataBytes: c.DataBytes, LeastBytes: c.LeastBytes, ChargedBytes: c.ChargedBytes,
	}
}

// DecodeContent is the inverse of EncodeContent.
func DecodeContent(m *homespb.Content) volume.Content {
	return volume.Content{
		Plugin: m.GetPlugin(), Image: m.GetImage(), Filesystem: m.GetFilesystem(), SectorBytes: int(m.GetSectorBytes()), Advisory: m.GetAdvisory(), AnyKind: m.GetAnyKind(), Owner: m.GetOwner(),
		Bytes: m.GetBytes(), FilesystemBytes: m.GetFilesystemBytes(), DataBytes: m.GetDataBytes(), LeastBytes: m.GetLeastBytes(), ChargedBytes: m.GetChargedBytes(),
	}
}

// Finding is something that a verification has found wrong on a node.
type Finding struct {
	Node, What string
	IsRepaired bool
}
