package proxy

import (
	"context"
	"slices"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/homes"
	"github.com/hostpath-csi/hostpath-csi/internal/operator/kubernetes/restorable"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

// The provisioner adds these parameters. A tenant cannot set them.
const (
	claimNamespaceKey = "csi.storage.k8s.io/pvc/namespace"
	claimNameKey      = "csi.storage.k8s.io/pvc/name"
)

// create makes a claim's volume, from earlier data if the claim asks for that.
func (p *proxy) create(ctx context.Context, req *csi.CreateVolumeRequest) (*csi.CreateVolumeResponse, error) {
	namespace, name := req.GetParameters()[claimNamespaceKey], req.GetParameters()[claimNameKey]
	if namespace == "" || name == "" {
		return p.controller.CreateVolume(ctx, req)
	}
	claim, err := p.client.CoreV1().PersistentVolumeClaims(namespace).Get(ctx, name, metav1.GetOptions{})
	if err != nil && !apierrors.IsNotFound(err) {
		return nil, status.Errorf(codes.Unavailable, "cannot read the claim to see whether it asks for a restore, and will try again: %v", err)
	}
	// The provisioner goes on with an unfinished call after its claim has gone, so that it can delete the volume.
	isGone := err != nil || !strings.HasSuffix(req.GetName(), string(claim.UID))
	var wanted string
	var asks bool
	if !isGone {
		wanted, asks = claim.Annotations[restorable.Annotation]
	}
	switch hasSource := req.GetVolumeContentSource() != nil; {
	case asks && hasSource:
		return nil, status.Errorf(codes.InvalidArgument, "the claim has both a dataSource and the annotation %s: remove one of them", restorable.Annotation)
	case hasSource || !asks && !isGone:
		return p.controller.CreateVolume(ctx, req)
	}

	if backup, isRestoring := p.restoring.Load(req.GetName()); isRestoring {
		return p.fromBackup(ctx, req, backup.(string))
	}
	nodes, volumes, err := p.survey(ctx)
	if err != nil {
		return nil, err
	}
	if i := slices.IndexFunc(volumes, func(v *adminpb.Volume) bool { return v.GetName() == req.GetName() && v.GetDeleted() == 0 }); i >= 0 {
		return p.resume(ctx, req, volumes[i])
	}
	if isGone {
		return nil, status.Error(codes.NotFound, "the claim has been deleted, so it gets no volume")
	}
	source, err := p.choose(ctx, claim, wanted, nodes, volumes)
	if err != nil {
		return nil, err
	}
	if source == nil {
		p.events.Event(claim, corev1.EventTypeNormal, "NothingToRestore", "No kept volume and no backup is of a claim with this name, so this one starts empty")
		return p.controller.CreateVolume(ctx, req)
	}
	if err := checkFit(req, *source); err != nil {
		return nil, err
	}
	p.log.Info("restoring", "claim", namespace+"/"+name, "from", source.ID)
	p.events.Eventf(claim, corev1.EventTypeNormal, "Restoring", "The claim starts from %s", source)
	if !source.IsKept() {
		return p.fromBackup(ctx, req, source.ID)
	}
	return p.undelete(ctx, req, volumes[slices.IndexFunc(volumes, func(v *adminpb.Volume) bool { return v.GetId() == source.ID })])
}

// checkFit refuses a source of the other volume mode, or one so large that it would get round a ResourceQuota.
func checkFit(req *csi.CreateVolumeRequest, source restorable.Source) error {
	for _, capability := range req.GetVolumeCapabilities() {
		if isBlock := capability.GetBlock() != nil; isBlock != source.Block {
			mode := corev1.PersistentVolumeBlock
			if isBlock {
				mode = corev1.PersistentVolumeFilesystem
			}
			return status.Errorf(codes.InvalidArgument, "%s has another volume mode: create the claim again with volumeMode: %s", source, mode)
		}
	}
	// The margin is for the driver's rounding of the same request.
	if asked := req.GetCapacityRange().GetRequiredBytes(); source.Bytes-asked > asked/16+volume.MiB {
		size := resource.NewQuantity((source.Bytes+volume.MiB-1)/volume.MiB*volume.MiB, resource.BinarySI)
		return status.Errorf(codes.OutOfRange, "%s is larger than the claim: create the claim again with a request of %s", source, size)
	}
	return nil
}

func (p *proxy) fromBackup(ctx context.Context, req *csi.CreateVolumeRequest, id string) (*csi.CreateVolumeResponse, error) {
	p.restoring.Store(req.GetName(), id)
	req.VolumeContentSource = &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Snapshot{Snapshot: &csi.VolumeContentSource_SnapshotSource{SnapshotId: id}}}
	resp, err := p.controller.CreateVolume(ctx, req)
	if !isUnfinished(err) {
		p.restoring.Delete(req.GetName())
	}
	return resp, err
}

// isUnfinished reports whether the provisioner takes an error to mean that the work may still go on.
func isUnfinished(err error) bool {
	return slices.Contains([]codes.Code{codes.Canceled, codes.DeadlineExceeded, codes.Unavailable, codes.Aborted}, status.Code(err))
}

// undelete gives a kept volume the request's name, by which a retry finds it.
func (p *proxy) undelete(ctx context.Context, req *csi.CreateVolumeRequest, v *adminpb.Volume) (*csi.CreateVolumeResponse, error) {
	isAlike := slices.Contains([]string{"", v.GetPlugin(), v.GetConvertedFrom()}, req.GetParameters()["plugin"])
	for _, capability := range req.GetVolumeCapabilities() {
		filesystem, isMultiNode := capability.GetMount().GetFsType(), strings.HasPrefix(capability.GetAccessMode().GetMode().String(), "MULTI_NODE")
		isAlike = isAlike && (filesystem == "" || v.GetFilesystem() == "" || v.GetConvertedFrom() != "" || strings.EqualFold(filesystem, v.GetFilesystem())) && (v.GetShared() || !isMultiNode)
	}
	if !isAlike {
		return nil, status.Errorf(codes.InvalidArgument, "the kept volume %s (plugin %s) is of another kind than the claim asks for: create the claim again with its earlier StorageClass and access modes", v.GetId(), v.GetPlugin())
	}
	// For as long as the old PersistentVolume exists, the provisioner may delete its volume once more.
	all, err := p.client.CoreV1().PersistentVolumes().List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, status.Errorf(codes.Unavailable, "cannot list the PersistentVolumes, and will try again: %v", err)
	}
	for _, pv := range all.Items {
		if source := pv.Spec.CSI; source != nil && source.Driver == p.driverName && source.VolumeHandle == v.GetId() {
			return nil, status.Errorf(codes.Unavailable, "the kept volume still has the PersistentVolume %s: wait until that has gone, or ask an administrator to delete it", pv.Name)
		}
	}
	if _, err := p.admin.Undelete(ctx, &adminpb.UndeleteRequest{VolumeId: v.GetId(), Name: req.GetName()}); err != nil {
		return nil, status.Errorf(codes.Unavailable, "cannot bring back the volume %s, and will try again: %s", v.GetId(), status.Convert(err).Message())
	}
	return p.adapt(ctx, req, v)
}

// resume finishes a request whose volume exists already.
func (p *proxy) resume(ctx context.Context, req *csi.CreateVolumeRequest, v *adminpb.Volume) (_ *csi.CreateVolumeResponse, err error) {
	// The driver adds standbys only in a create, so that is repeated. It must go to the volume's node, whichever one the
	// scheduler has chosen by now: any other would make a second volume.
	req.AccessibilityRequirements = &csi.TopologyRequirement{Requisite: []*csi.Topology{{Segments: map[string]string{ident.TopologyKey: homes.Primary(v)}}}}
	if ident.IsBackupID(v.GetSource()) {
		_, err = p.fromBackup(ctx, req, v.GetSource())
		p.restoring.Delete(req.GetName())
	} else if v.GetSource() == "" {
		_, err = p.controller.CreateVolume(ctx, req)
	}
	if err != nil && status.Code(err) != codes.AlreadyExists { // An undeleted volume may well differ from the request.
		return nil, err
	}
	return p.adapt(ctx, req, v)
}

// adapt gives a volume that exists the request's size and mutable parameters, and describes it.
func (p *proxy) adapt(ctx context.Context, req *csi.CreateVolumeRequest, v *adminpb.Volume) (*csi.CreateVolumeResponse, error) {
	// With this code the provisioner keeps trying even if the claim is deleted, so the volume is not left without an owner.
	failed := func(step string, err error) error {
		return status.Errorf(codes.Unavailable, "the volume %s is back, but cannot be %s yet: %s", v.GetId(), step, status.Convert(err).Message())
	}
	// The provisioner deletes a volume that is smaller than it asked for.
	if v.GetBytes() < req.GetCapacityRange().GetRequiredBytes() {
		if _, err := p.controller.ControllerExpandVolume(ctx, &csi.ControllerExpandVolumeRequest{VolumeId: v.GetId(), CapacityRange: req.GetCapacityRange()}); err != nil {
			return nil, failed("expanded", err)
		}
	}
	// Without a VolumeAttributesClass, the volume keeps the schedules and standbys that it had.
	if len(req.GetMutableParameters()) > 0 {
		modify := &csi.ControllerModifyVolumeRequest{VolumeId: v.GetId(), MutableParameters: withInitial(req.GetMutableParameters())}
		if _, err := p.controller.ControllerModifyVolume(ctx, modify); err != nil {
			return nil, failed("given its VolumeAttributesClass", err)
		}
	}
	got, err := p.controller.ControllerGetVolume(ctx, &csi.ControllerGetVolumeRequest{VolumeId: v.GetId()})
	if err != nil {
		return nil, failed("described", err)
	}
	return &csi.CreateVolumeResponse{Volume: got.GetVolume()}, nil
}
