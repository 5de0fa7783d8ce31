package proxy

import (
	"context"
	"errors"
	"maps"
	"path"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// volumeNameKey is the third of the keys that the resizer adds to a class's parameters, beside those of the claim.
const volumeNameKey = "csi.storage.k8s.io/pv/name"

// modify applies a VolumeAttributesClass, unless the volume has it already.
func (p *proxy) modify(ctx context.Context, req *csi.ControllerModifyVolumeRequest) (*csi.ControllerModifyVolumeResponse, error) {
	class := req.GetMutableParameters()
	if name := class[claimNameKey]; name != "" {
		core := p.client.CoreV1()
		claim, noClaim := core.PersistentVolumeClaims(class[claimNamespaceKey]).Get(ctx, name, metav1.GetOptions{})
		pv, noVolume := core.PersistentVolumes().Get(ctx, class[volumeNameKey], metav1.GetOptions{})
		if err := errors.Join(noClaim, noVolume); err != nil {
			return nil, status.Errorf(codes.Unavailable, "cannot tell whether the claim's class has changed, which is tried again: %v", err)
		}
		if hasForgottenItsClass(claim, pv) {
			return new(csi.ControllerModifyVolumeResponse), nil
		}
	}
	maps.DeleteFunc(class, func(key, _ string) bool {
		return key == claimNameKey || key == claimNamespaceKey || key == volumeNameKey
	})
	req.MutableParameters = withInitial(class)
	return p.controller.ControllerModifyVolume(ctx, req)
}

// hasForgottenItsClass is true for a claim that was Lost, as while its PersistentVolume is replaced. Kubernetes then has
// the class applied again, which would undo what "volume modify" and "volume standby" have changed since.
func hasForgottenItsClass(claim *corev1.PersistentVolumeClaim, pv *corev1.PersistentVolume) bool {
	applied := ptr.Deref(pv.Spec.VolumeAttributesClassName, "")
	return applied != "" && applied == ptr.Deref(claim.Spec.VolumeAttributesClassName, "") && ptr.Deref(claim.Status.CurrentVolumeAttributesClassName, "") == ""
}

// withInitial adds to a class's parameters each one that it leaves out, with the value that the StorageClass gave.
func withInitial(class map[string]string) map[string]string {
	if class == nil {
		class = map[string]string{}
	}
	for _, long := range volume.MutableKeys() {
		_, hasLong := class[long]
		if _, hasShort := class[path.Base(long)]; !hasLong && !hasShort {
			class[long] = volume.Initial
		}
	}
	return class
}
