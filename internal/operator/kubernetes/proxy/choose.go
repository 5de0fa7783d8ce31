package proxy

import (
	"cmp"
	"context"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/homes"
	"github.com/hostpath-csi/hostpath-csi/internal/operator/kubernetes/restorable"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

// Tenants read this file's errors in their claims' events. So what the driver says of a whole node or repository, which
// may name other tenants' volumes, goes only to the log.

// survey returns every node and every volume, the deleted ones too. It fails unless all nodes answer.
func (p *proxy) survey(ctx context.Context) (nodes []string, volumes []*adminpb.Volume, _ error) {
	silent := func(node string, cause any) error {
		p.log.Warn("a restore waits for a node", "node", node, "error", cause)
		return status.Errorf(codes.Unavailable, "the restore waits for %s, which does not answer and may have the claim's data: if a node is gone for good, ask an administrator to run \"kubectl hostpath node forget\"", node)
	}
	list, err := p.admin.ListNodes(ctx, &adminpb.ListNodesRequest{})
	if err != nil || len(list.GetNodes()) == 0 {
		return nil, nil, silent("the driver", err)
	}
	for _, node := range list.GetNodes() {
		if node.GetError() != "" || node.GetMissing() {
			return nil, nil, silent("node "+cmp.Or(node.GetKey(), node.GetAddress()), node.GetError())
		}
		nodes = append(nodes, node.GetKey())
		// In this order, a volume that is deleted meanwhile is in both lists and not in neither.
		for _, deleted := range []bool{false, true} {
			for req := (&adminpb.ListRequest{Node: node.GetKey(), Deleted: deleted, Standbys: true}); ; {
				page, err := p.admin.ListVolumes(ctx, req)
				if err != nil {
					return nil, nil, silent("node "+node.GetKey(), err)
				}
				volumes = append(volumes, page.GetVolumes()...)
				if req.After = page.GetNext(); req.After == "" {
					break
				}
			}
		}
	}
	return nodes, homes.Merge(volumes), nil
}

// backups reads the repository through the first node that can. It returns none if no node has a repository.
func (p *proxy) backups(ctx context.Context, nodes []string, mustBeWhole bool) (_ []restorable.Source, failure error) {
	for _, node := range nodes {
		backups, err := restorable.Backups(ctx, p.admin, &adminpb.ListBackupsRequest{Node: node, Whole: mustBeWhole})
		if err == nil {
			return backups, nil
		}
		if !restorable.IsNoRepository(err) {
			p.log.Warn("a restore waits for the repository", "node", node, "error", err)
			failure = status.Error(codes.Unavailable, "the restore waits for the repository of backups, which cannot be read: ask an administrator to run \"kubectl hostpath doctor\"")
		}
	}
	return nil, failure
}

// choose returns what the value of a claim's annotation stands for, or nil if the claim is to start empty.
func (p *proxy) choose(ctx context.Context, claim *corev1.PersistentVolumeClaim, wanted string, nodes []string, volumes []*adminpb.Volume) (*restorable.Source, error) {
	key, sources := claim.Namespace+"/"+claim.Name, restorable.Kept(volumes)
	for _, v := range volumes {
		if wanted == restorable.Latest && v.GetClaim() == key && v.GetDeleted() == 0 {
			return nil, status.Errorf(codes.Unavailable, "the earlier volume of this claim, %s, still exists: wait until it has been deleted, or if its PersistentVolume is retained, ask an administrator to bind that to the claim", v.GetName())
		}
	}
	if wanted == restorable.Latest || ident.IsBackupID(wanted) {
		// With a part of the repository unreadable, the newest backup may be missing from the list, or the only one.
		backups, err := p.backups(ctx, nodes, wanted == restorable.Latest)
		if err != nil {
			return nil, err
		}
		sources = append(sources, backups...)
	}
	if wanted != restorable.Latest {
		for _, s := range sources {
			if s.ID == wanted && strings.HasPrefix(s.Claim, claim.Namespace+"/") {
				return &s, nil
			}
		}
		// The answer is the same whether or not another namespace has that ID.
		return nil, status.Errorf(codes.NotFound, "this namespace has no kept volume and no backup %.130q: set the annotation %s to the ID of one, or to %s", wanted, restorable.Annotation, restorable.Latest)
	}
	switch choices := restorable.Choose(sources, key); len(choices) {
	case 0:
		return nil, nil
	case 1:
		return &choices[0], nil
	default:
		return nil, status.Errorf(codes.FailedPrecondition, "several volumes have had this claim's name, and the newest may have been made empty by accident. %s", restorable.Advice(choices))
	}
}
